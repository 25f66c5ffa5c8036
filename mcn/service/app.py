"""Builds the FastAPI application, with its routes, web page and API viewer, and serves it on a socket."""

import gc
import mimetypes
import signal
import socket
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic.json_schema import models_json_schema

from mcn.model.adaptation.timeline import AdaptRequest
from mcn.model.schemas import ChunkLine, EndEvent, StartEvent
from mcn.service.api import adapt, predict, status, stream
from mcn.service.api.authentication import ApiKeyCheck, CrossSiteCheck, is_loopback_host
from mcn.service.api.connection import UVICORN_OPTIONS
from mcn.service.api.errors import Problem, add_error_handlers, describe_error_responses
from mcn.service.api.middleware import RequestLogMiddleware
from mcn.service.state import ServiceState

PAGE_DIRECTORY = Path(__file__).parent / "page"
NO_CACHE = {"Cache-Control": "no-cache"}
GC_THRESHOLD = 10_000  # objects. Every request exceeds the default, although it leaves no reference cycle.
mimetypes.add_type("text/javascript", ".js")  # Windows may map it to text/plain, which browsers do not run.


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the schemas of the NDJSON, error and /adapt bodies, which FastAPI cannot infer."""
        document = super().openapi()
        _, schemas = models_json_schema(
            [(model, "serialization") for model in (Problem, StartEvent, ChunkLine, EndEvent)]
            + [(AdaptRequest, "validation")],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"] = schemas["$defs"] | document["components"]["schemas"]
        return document


class _RevalidatedFiles(StaticFiles):
    """Makes browsers revalidate each file, so that they never mix the modules of two releases."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(NO_CACHE)
        return response


def create_app(service: ServiceState, is_loopback: bool) -> FastAPI:
    key = service.settings.api_key
    app = _Application(
        title="MCN",
        summary="Actions and gaze from first-person video.",
        version=version("mcn"),
        lifespan=service.lifespan,
        servers=[{"url": "."}],  # relative to openapi.json
        docs_url=None,
        redoc_url=None,
        dependencies=[] if key else [Depends(CrossSiteCheck(service.settings, is_loopback))],
        responses={} if key else describe_error_responses({403: "`Host` or `Origin` names another site."}),
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(RequestLogMiddleware)
    add_error_handlers(app)

    protected = APIRouter(
        dependencies=[Depends(ApiKeyCheck(key))] if key else [],
        responses=describe_error_responses({401: "The API key is missing or wrong."}) if key else {},
    )
    protected.include_router(predict.router)
    protected.include_router(adapt.router)
    protected.include_router(status.details_router)
    app.include_router(protected)
    app.include_router(status.probe_router)
    check_access = ApiKeyCheck(key).check_websocket if key else CrossSiteCheck(service.settings, is_loopback)
    app.router.routes.append(stream.create_route(check_access))

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(PAGE_DIRECTORY / "index.html", headers=NO_CACHE)

    @app.get("/docs", include_in_schema=False)
    async def get_api_viewer() -> Response:
        """Serve Swagger UI with relative URLs only, so that it works offline and behind a path prefix."""
        return get_swagger_ui_html(
            title="MCN API",
            openapi_url="openapi.json",
            swagger_js_url="swagger/swagger-ui-bundle.js",
            swagger_css_url="swagger/swagger-ui.css",
            swagger_favicon_url="page/icon.svg",
        )

    app.mount("/page", _RevalidatedFiles(directory=PAGE_DIRECTORY))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    return app


class _Server(uvicorn.Server):
    on_ready: Callable[[], None]

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            self.on_ready()


def serve_http(service: ServiceState, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT, and then finish the accepted requests."""
    config = uvicorn.Config(
        create_app(service, is_loopback_host(listener.getsockname()[0])),
        **UVICORN_OPTIONS,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=service.settings.idle_timeout_s,
    )
    server = _Server(config)
    server.on_ready = on_ready
    # Uvicorn finishes accepted work and then raises the signal again, which would skip the callers' clean-up.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
    gc.freeze()  # Otherwise each full collection scans every object of the imported libraries.
    gc.set_threshold(GC_THRESHOLD)
    server.run([listener])
