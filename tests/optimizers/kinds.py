"""Optimizers whose state is not in their parameters' dtype, or that write the parameters from a copy."""

import copy

import torch


class Base(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.02):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                self.change(parameter, self.state[parameter], parameter.grad.float() * -group["lr"])


class Master(Base):
    def change(self, parameter, state, update):
        if not state:
            state["master"] = parameter.to(torch.float32, copy=True)
        parameter.copy_(state["master"].add_(update))


class Mixed(Master):
    """Its state has one of everything that torch's `load_state_dict` changes."""

    def change(self, parameter, state, update):
        if not state:
            state.update(master=parameter.float(), kind="signs", sums=[torch.zeros_like(update, dtype=torch.float64)])
            state["counts"] = torch.full_like(update, 1001, dtype=torch.int32)
        state["counts"] += (update > 0).int()
        super().change(parameter, state, update + 0.1 * state["sums"][0].add_(update).float())


class Copying(Mixed):
    def load_state_dict(self, state_dict):
        super().load_state_dict(copy.deepcopy(state_dict))


class Casting(Master):
    """It loads by itself, as torch once did."""

    def load_state_dict(self, state_dict):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            saved = state_dict["state"].get(number, {})
            self.state[parameter] = {key: each.to(parameter.dtype) for key, each in saved.items()}
        self.param_groups[0]["lr"] = state_dict["param_groups"][0]["lr"]


class Rounding(Casting):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state.update({key: each.float() for key, each in state.items()})


class Wrapper(torch.optim.Optimizer):
    """As Accelerate's and Lightning's, it skips torch's `__init__`."""

    def __init__(self, parameters):
        self.optimizer = Mixed(parameters)

    def __getattr__(self, name):
        return getattr(self.optimizer, name)

    def step(self):
        self.optimizer.step()

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict):
        self.optimizer.load_state_dict(state_dict)


class Kahan(Base):
    def change(self, parameter, state, update):
        lost, before = state.setdefault("lost", torch.zeros_like(parameter)).add_(update), parameter.clone()
        lost.add_(before.sub_(parameter.add_(lost)))


class ScheduleFree(Base):
    """arXiv 2405.15682, with SGD."""

    def change(self, parameter, state, update):
        if not state:
            state.update(z=parameter.clone(), steps=0)
        state["steps"] += 1
        parameter.lerp_(state["z"], 1 / state["steps"]).add_(update, alpha=1 - 0.9 * (1 - 1 / state["steps"]))
        state["z"].add_(update)


class MastersInAList(Base):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.masters = [each.detach().float() for each in self.param_groups[0]["params"]]

    def change(self, parameter, state, update):
        (number,) = [number for number, each in enumerate(self.param_groups[0]["params"]) if each is parameter]
        parameter.copy_(self.masters[number].add_(update))


class FlatMasters(Base):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.flat = torch.cat([each.detach().float().flatten() for each in self.param_groups[0]["params"]])

    def change(self, parameter, state, update):
        parameters = self.param_groups[0]["params"]
        parts = dict(zip(parameters, self.flat.split([each.numel() for each in parameters]), strict=True))
        parameter.copy_(parts[parameter].view_as(parameter).add_(update))


class HiddenMasters(Base):
    def __init__(self, parameters):
        super().__init__(parameters)
        masters = {each: each.detach().float() for each in self.param_groups[0]["params"]}
        self.change = lambda parameter, state, update: parameter.copy_(masters[parameter].add_(update))


def adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=0.01, beta1=0.9, relative_step=False)


def nadam(parameters):
    """Its `mu_product` has 32 bits, whatever the parameter has."""
    return torch.optim.NAdam(parameters, lr=0.01, foreach=False)
