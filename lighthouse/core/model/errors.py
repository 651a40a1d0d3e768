"""The error with which the rules refuse a call."""


class Refusal(Exception):
    """A call that is not carried out, with a code for programs and a sentence for people."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail


def invalid(field: str, problem: str) -> Refusal:
    return Refusal("invalid_request", f"{field}: {problem}")
