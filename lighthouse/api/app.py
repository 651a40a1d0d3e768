"""The ASGI application: one gate that every call passes, with FastAPI's routes behind it.

The gate alone decides which route a call is for, so no spelling of a path reaches a route under another's rules.
"""

from collections.abc import Iterable
from time import perf_counter
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive, Scope, Send

from lighthouse import __version__
from lighthouse.api import bodies, errors, job_routes, metrics, pages, reference, replica_routes
from lighthouse.api.asgi import CALLER, MAX_BODY_BYTES, HungUp, closing, read_body, refusal_headers, send_refusal
from lighthouse.api.guards.access import OPEN_ROUTES, Access
from lighthouse.core.model.errors import Refusal
from lighthouse.service.service import Service


class App:
    def __init__(
        self,
        service: Service,
        *,
        access: Access | None = None,
        max_body_bytes: int = MAX_BODY_BYTES,
        path_prefix: str = "",
        torchft: job_routes.TorchftJob | None = None,
    ) -> None:
        self.service = service
        self.access = access or Access()
        self.max_body_bytes = max_body_bytes
        self.path_prefix = path_prefix
        self.api = _Api(
            title="Lighthouse",
            version=__version__,
            description=reference.INTRODUCTION,
            docs_url=None,
            redoc_url=None,
            exception_handlers=dict.fromkeys((Refusal, RequestValidationError, HTTPException), self._refuse),
        )
        routers = [
            replica_routes.routes(service),
            job_routes.reading(service),
            job_routes.steering(service, torchft),
            self._own_routes(),
        ]
        # With `include_router`, FastAPI builds each route again at its first call, while heartbeats wait.
        routes = []
        for route in (each for router in routers for each in router.routes):
            assert isinstance(route, APIRoute)
            route.operation_id = route.name
            routes.append(route)
        self.api.routes.extend(routes)
        self._routes = _route_names(routes)
        self.metrics = metrics.Metrics(service, {name for each in self._routes.values() for name in each.values()})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.service.draining:  # Kubernetes balances connections, so only a new one finds another instance.
            send = closing(send)
        started, route = perf_counter(), ""
        path, job, methods = self._find(scope["path"])
        try:
            route = methods.get(scope["method"], "")
            if not route:
                raise _unrouted(methods)
            self.metrics.requests[route] += 1
            await self._serve(route, path, job, scope, receive, send)
        except Refusal as refusal:
            self.metrics.count_error(refusal.code)
            allow = [(b"allow", ", ".join(methods).encode())] if refusal.code == "wrong_method" else []
            await send_refusal(send, refusal, *allow)
        except HungUp:
            return
        except Exception:
            self.metrics.count_error("internal_error")
            raise
        if latencies := self.metrics.latencies.get(route):
            latencies.observe(perf_counter() - started)

    def _find(self, path: str) -> tuple[str, str | None, dict[str, str]]:
        """The path as FastAPI knows it, the job in it, and the names of its routes by method."""
        path = path.rstrip("/")
        if self.path_prefix and f"{path}/".startswith(f"{self.path_prefix}/"):
            path = path[len(self.path_prefix) :]
        if path.startswith("/v1/jobs/"):
            job, slash, action = path[len("/v1/jobs/") :].partition("/")
            return path, job, self._routes.get(f"/v1/jobs/{{job}}{slash}{action}", {}) if job else {}
        return path or "/", None, self._routes.get(path or "/", {})

    async def _serve(self, route: str, path: str, job: str | None, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        visible = self.access.admit(route, job, scope["method"], scope.get("scheme", "http"), headers)
        body = bodies.prepared(await read_body(headers, receive, 0 if route in OPEN_ROUTES else self.max_body_bytes))
        if job is not None and route in replica_routes.ROUTES and CALLER in scope:
            await replica_routes.ROUTES[route].serve(self.service, job, body, scope[CALLER], send)
            return
        # Bodies are JSON whatever their label says, because a plain `curl -d` labels them as a form.
        headers[b"content-type"] = b"application/json"
        scope = {**scope, "path": path, "headers": list(headers.items()), job_routes.VISIBLE: visible}
        if scope["method"] == "HEAD":  # The server, which keeps its own scope, leaves out the body.
            scope["method"] = "GET"
        await self.api(scope, _replay(body or b"{}", receive), send)

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = errors.from_validation(error.errors())
        refusal = error if isinstance(error, Refusal) else Refusal("invalid_json", "the body must be JSON, in UTF-8")
        self.metrics.count_error(refusal.code)
        body = errors.Problem(code=refusal.code, detail=refusal.detail).model_dump_json()
        headers = {name.decode(): value.decode() for name, value in refusal_headers(refusal)}
        return Response(body, errors.status_of(refusal), headers, "application/json")

    def _own_routes(self) -> APIRouter:
        router = APIRouter(tags=["instance"])

        @router.get("/healthz")
        async def healthz() -> job_routes.Done:
            """The process is serving. It says nothing of the store, whose outage a restart would not mend."""
            return job_routes.Done("alive")

        @router.get("/readyz", responses={503: errors.documented()[503]})
        async def readyz() -> job_routes.Done:
            """The store answers, and the instance is not shutting down."""
            self.service.check_ready()
            return job_routes.Done("ready")

        denied: dict[int | str, dict[str, Any]] = {
            status: {"description": errors.documented()[status]["description"], "content": errors.PROBLEM_CONTENT}
            for status in (401, 403)
        }

        @router.get("/metrics", name="metrics", response_class=PlainTextResponse, responses=denied)
        async def get_metrics(request: Request) -> Response:
            """Prometheus metrics. They are served even while the store is down."""
            text = await self.metrics.exposition(request.scope[job_routes.VISIBLE])
            return Response(text, media_type=metrics.CONTENT_TYPE)

        @router.get("/", include_in_schema=False)
        async def dashboard() -> Response:
            return pages.page("dashboard")

        @router.get("/docs", include_in_schema=False)
        async def docs() -> Response:
            return pages.page("docs")

        return router


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return reference.complete(super().openapi())


def _route_names(routes: Iterable[APIRoute]) -> dict[str, dict[str, str]]:
    names = {"/openapi.json": {"GET": "openapi"}}
    for route in routes:
        names.setdefault(route.path, {}).update(dict.fromkeys(route.methods or (), route.name))
    return {path: {**each, "HEAD": each["GET"]} if "GET" in each else each for path, each in names.items()}


def _unrouted(methods: dict[str, str]) -> Refusal:
    if methods:
        return Refusal("wrong_method", f"this route takes {', '.join(methods)}; see /docs")
    return Refusal("unknown_route", "there is no such route; see /docs")


def _replay(body: bytes, receive: Receive) -> Receive:
    messages: list[Message] = [{"type": "http.request", "body": body}]

    async def replayed() -> Message:
        return messages.pop() if messages else await receive()

    return replayed
