"""The ASGI application: one gate that every call passes, with the trainers' routes and FastAPI behind it."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from lighthouse.api import errors, job_routes, replica_routes
from lighthouse.api.asgi import HungUp, read_body, send_refusal
from lighthouse.core.errors import Refusal
from lighthouse.service.service import Service

MAX_BODY_BYTES = 1 << 20


class App:
    def __init__(self, service: Service, *, max_body_bytes: int = MAX_BODY_BYTES) -> None:
        self.service = service
        self.max_body_bytes = max_body_bytes
        self.api = _fastapi(service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.api(scope, receive, send)
            return
        try:
            await self._serve(scope, receive, send)
        except Refusal as refusal:
            await send_refusal(send, refusal)
        except HungUp:
            return

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = await read_body(scope, receive, self.max_body_bytes)
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/") or "/"
        match scope["method"], path.split("/"):
            case "POST", ["", "v1", "jobs", job, action] if job and action in replica_routes.ROUTES:
                await replica_routes.ROUTES[action].serve(self.service, job, body, receive, send)
            case _:
                await self.api(_as_json(scope, path), _replay(body or b"{}", receive), send)


def _as_json(scope: Scope, path: str) -> Scope:
    """Bodies are JSON whatever their label says, because a plain `curl -d` labels them as a form."""
    headers = [(name, value) for name, value in scope["headers"] if name != b"content-type"]
    return {**scope, "path": path, "headers": [*headers, (b"content-type", b"application/json")]}


def _replay(body: bytes, receive: Receive) -> Receive:
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return messages.pop() if messages else await receive()

    return replayed


def _fastapi(service: Service) -> FastAPI:
    api = FastAPI(
        title="Lighthouse",
        version=version("quorum-lighthouse"),
        description="Forms quorums of training replicas, and plans who heals from whom.",
        redirect_slashes=False,
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    api.include_router(replica_routes.documentation())
    api.include_router(job_routes.reading(service))
    api.include_router(job_routes.steering(service))

    @api.get("/healthz", tags=["probes"])
    async def healthz() -> job_routes.Done:
        """The process is serving. It says nothing of the store, whose outage a restart would not mend."""
        return job_routes.Done("alive")

    @api.get("/readyz", tags=["probes"], responses={503: errors.documented()[503]})
    async def readyz() -> job_routes.Done:
        """The store answers, and the instance is not shutting down."""
        service.check_ready()
        return job_routes.Done("ready")

    def problem(status: int, code: str, detail: str, headers: dict[str, str] | None = None) -> JSONResponse:
        return JSONResponse({"code": code, "detail": detail}, status, headers)

    @api.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> JSONResponse:
        return problem(errors.STATUS[refusal.code], refusal.code, refusal.detail)

    @api.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        return await refused(request, errors.from_validation(error.errors()))

    @api.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> JSONResponse:
        code = {404: "unknown_route", 405: "wrong_method"}.get(error.status_code, "invalid_json")
        return problem(error.status_code, code, f"{error.detail}; see /docs for the routes", dict(error.headers or {}))

    return api
