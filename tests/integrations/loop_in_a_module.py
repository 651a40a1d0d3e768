"""A loop on Accelerate whose variables are global ones. `loop_scripts` runs it, and gives it two of them."""

from tests.harness.trainer import trap
from tests.integrations import scenarios
from tests.integrations.accelerate_scripts import prepare
from tests.integrations.loop_scripts import job_of

directory, options = globals()["directory"], globals()["options"]
accelerator, model, optimizer, _, loader, _ = prepare(directory, options)
completed, history = 0, []


def note_step():
    global completed
    completed += 1
    accelerator.log({"length": length}, step=completed)
    scenarios.after_step(completed)


with job_of(accelerator, loader, options) as loop:
    for epoch in loop.epochs():
        total = 0
        for batch in loop.batches():
            trap("pass", completed)
            length = batch[0].shape[1]
            with accelerator.accumulate(model):
                loss = scenarios.token_loss(model, [batch[at] for at in (0, 1)]) / (1 + completed)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                total += loss.detach() * batch[0].numel() / 100
                accelerator.log({"total": total.item()}, step=completed)
                note_step()
        history.append([epoch, total])
scenarios.report(accelerator.unwrap_model(model), kept=history)
