"""The HTTP routes: metrics, health checks, the dashboard's files and its API."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from mqcluster.cluster.broker import Broker
from mqcluster.gateway.http.api.call import Call, Handler, cause_of
from mqcluster.gateway.http.api.catalog import ACTIONS, READS
from mqcluster.gateway.http.clients import Clients
from mqcluster.gateway.http.guard import Guard
from mqcluster.gateway.http.logouts import Logouts
from mqcluster.gateway.http.metrics import CONTENT_TYPE, Metrics
from mqcluster.gateway.http.tokens import Tokens
from mqcluster.protocol.errors import AccessDenied, Conflict, Error, InternalError, InvalidRequest, NotFound, Refused
from mqcluster.protocol.util.supervisor import Part, Supervisor

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATUSES = {InvalidRequest: 400, AccessDenied: 403, NotFound: 404, Conflict: 409, InternalError: 500, Error: 503}
_NO_LOGIN = "this needs a login that is still valid. To get a link, run: mqcluster dashboard"


def make_app(broker: Broker, tokens: Tokens, clients: Clients, logouts: Logouts) -> ASGIApp:
    metrics = Metrics(broker)

    async def scrape(request: Request) -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE)

    async def ready(request: Request) -> Response:
        why = broker.cause_ofy()
        if why is not None:
            return PlainTextResponse(f"not ready: {why}\n", 503)
        return PlainTextResponse("ready\n")

    async def answer(handler: Handler, request: Request) -> Response:
        login = tokens.read(_token_of(request))
        if login is None or tokens.is_ended(login):
            return _no_login()
        call = partial(Call, login, broker.address, request.query_params)
        try:
            if request.method == "POST":
                async with clients.for_acting(login.user) as client:
                    return JSONResponse(await handler(call(client)))
            client = await clients.for_reading(login.user)
            return JSONResponse(await handler(call(client)))
        except Error as error:
            status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
            return JSONResponse({"error": cause_of(str(error)), "is_refused": isinstance(error, Refused)}, status)

    async def log_out(request: Request) -> Response:
        if (login := tokens.read(_token_of(request))) is None:
            return _no_login()
        logouts.begin(login)
        if "relayed" in request.query_params:  # by another broker, which tells the rest itself
            return JSONResponse({})
        return JSONResponse({"everywhere": await logouts.has_reached_all(login)})

    route = partial(_contained_route, broker.supervisor)
    routes = [route("/metrics", scrape), route("/readyz", ready), _static_route("/healthz", b"alive\n", "text/plain")]
    # The page's own files are the same for everybody, and hold no data.
    for file in (file for file in _STATIC.iterdir() if file.suffix in _MEDIA_TYPES):
        path = "/" if file.name == "index.html" else f"/{file.name}"
        routes.append(_static_route(path, file.read_bytes(), _MEDIA_TYPES[file.suffix]))
    for method, handlers in (("GET", READS), ("POST", ACTIONS)):
        for name, handler in handlers.items():
            routes.append(route(f"/api/{name}", partial(answer, handler), method))
    routes.append(route("/api/logout", log_out, "POST"))
    return Guard(Starlette(routes=routes), has_tls=broker.access.has_tls)


def _contained_route(
    supervisor: Supervisor, path: str, endpoint: Callable[[Request], Awaitable[Response]], method: str = "GET"
) -> Route:
    """Return a route whose unexpected failures are logged, counted and answered with status 500."""

    async def serve(request: Request) -> Response:
        try:
            return await endpoint(request)
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            error = supervisor.absorb(Part.HTTP, f"the request {method} {path}", raised)
            return JSONResponse({"error": str(error)}, 500)

    return Route(path, serve, methods=[method])


def _token_of(request: Request) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


def _no_login() -> Response:
    return JSONResponse({"error": _NO_LOGIN}, 401, {"WWW-Authenticate": "Bearer"})


def _static_route(path: str, content: bytes, media_type: str) -> Route:
    async def serve(request: Request) -> Response:
        return Response(content, media_type=media_type)

    return Route(path, serve)
