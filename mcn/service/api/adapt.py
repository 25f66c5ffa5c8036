"""POST /adapt and its downloads. Each request carries all of its data, and the server keeps none."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect

from mcn.model.adaptation.base_model import EMBEDDING, BaseModelInfo, create_unsupported_error
from mcn.model.adaptation.downloads import TimelineFormat, format_examples, format_timeline
from mcn.model.adaptation.graph import append_head
from mcn.model.adaptation.timeline import AdaptRequest, AdaptResponse, Timeline
from mcn.model.errors import InputError, LimitError, ModelError
from mcn.model.modelfile import ModelFile, read_model
from mcn.model.prompts import create_prompt_scorer
from mcn.model.schemas import ModelInfo
from mcn.service.api.errors import describe_error_responses
from mcn.service.api.spool import Spool
from mcn.service.api.uploads import iter_body
from mcn.service.inference.engine import ServedModel
from mcn.service.inference.model_manager import WatchedFile
from mcn.service.settings import MB
from mcn.service.state import ExitStackDependency, ServiceDependency, ServiceState

MAX_BODY_MB = 200
MAX_JSON_VALUES = 500_000  # Parsing takes memory for each value, however short it is.
ADAPTED_NAME = "adapted"
BINARY = "application/octet-stream"
MEDIA_TYPES = {"csv": "text/csv", "manifest": "text/csv", "eaf": "text/xml", "boris": "application/json"}
BODY_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/AdaptRequest"}}}
BODY = {"requestBody": {"required": True, "content": BODY_CONTENT}}
ERROR_DESCRIPTIONS = {
    408: "The upload is too slow.",
    413: "The body exceeds a limit.",
    422: "The body cannot be used, or the model cannot be adapted.",
    503: "The server is busy, or a model is failing or loading. Try again after `Retry-After` seconds.",
}

router = APIRouter(responses=describe_error_responses(ERROR_DESCRIPTIONS))
_parsing_lock = asyncio.Lock()  # Only one body is in memory at a time. The others wait in their spools.
_base_model_cache: dict[str, BaseModelInfo] = {}  # for the latest model version only
_base_model_lock = threading.Lock()


class AnnotationsQuery(BaseModel, extra="forbid"):
    format: Literal[TimelineFormat, "manifest"] = Field(
        "csv", description="The timeline as a table, for ELAN or for BORIS, or the examples as a manifest."
    )


def _describe_file(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {name: {"schema": {}} for name in media_types}}}


@router.post(
    "/adapt", summary="Label a video from examples", response_model=AdaptResponse, openapi_extra=BODY
)
async def relabel_video(request: Request, service: ServiceDependency) -> Response:
    async with _open_timeline(request, service) as (timeline, model):
        result = await _relabel(timeline, model)
        return Response(await asyncio.to_thread(result.model_dump_json), media_type="application/json")


@router.post(
    "/adapt/annotations",
    summary="The labeled timeline or the examples, as a file",
    response_class=Response,
    responses=_describe_file(*MEDIA_TYPES.values()),
    openapi_extra=BODY,
)
async def download_annotations(
    request: Request, query: Annotated[AnnotationsQuery, Query()], service: ServiceDependency
) -> Response:
    async with _open_timeline(request, service) as (timeline, model):
        if query.format == "manifest":
            content = await asyncio.to_thread(format_examples, timeline.request)
        else:
            result = await _relabel(timeline, model)
            content = await asyncio.to_thread(format_timeline, timeline.request, result, query.format)
        return Response(content, media_type=MEDIA_TYPES[query.format])


@router.post(
    "/adapt/model",
    summary="The model file that the examples define",
    response_class=Response,
    responses=_describe_file(BINARY),
    openapi_extra=BODY,
)
async def download_model(
    request: Request, service: ServiceDependency, stack: ExitStackDependency
) -> Response:
    spool = stack.enter_context(closing(Spool()))
    async with _open_timeline(request, service) as (timeline, model):
        if timeline.typed_labels:
            raise InputError(
                f"A model file needs an example of every label. Mark one of '{timeline.typed_labels[0]}', or "
                "remove that label.",
                "label_without_examples",
            )
        await spool.write(await asyncio.to_thread(_build_model_file, timeline, model))
    headers = {
        "Content-Disposition": f'attachment; filename="{ADAPTED_NAME}.onnx"',
        "Content-Length": str(spool.size),
    }
    return StreamingResponse(spool.iter_blocks(), headers=headers, media_type=BINARY)


def require_embedding(model: ServedModel) -> None:
    """Raises InputError unless the model's graph outputs an embedding."""
    if EMBEDDING not in model.output_names:
        raise create_unsupported_error(model.spec)


def preload_base_model(model: ServedModel) -> None:
    """Starts reading the model's file in a thread, so that the first /adapt request does not wait for it."""
    if model.version not in _base_model_cache and not _base_model_lock.locked():
        future = asyncio.get_running_loop().run_in_executor(None, _load_base_model, model)
        future.add_done_callback(asyncio.Future.exception)  # /adapt repeats a failed read, and reports it.


@asynccontextmanager
async def _open_timeline(
    request: Request, service: ServiceState
) -> AsyncIterator[tuple[Timeline, ServedModel]]:
    """Receives the body and fits its head, on the model that was current when the request arrived."""
    model = service.get_model()
    request.state.model = model.version
    require_embedding(model)
    async with service.admission.acquire_slot(request.state.client_activity):
        with closing(Spool()) as body:
            await _receive_body(request, service, body)
            async with _parsing_lock:
                if await request.is_disconnected():  # The page aborts a request when an edit supersedes it.
                    raise ClientDisconnect
                yield await asyncio.to_thread(_create_timeline, body.get_source(), model), model


async def _receive_body(request: Request, service: ServiceState, body: Spool) -> None:
    def check_size(size: int, value_count: int) -> None:
        if size > MAX_BODY_MB * MB or value_count > MAX_JSON_VALUES:
            raise LimitError(
                f"The body is over the limit of {MAX_BODY_MB} MB or {MAX_JSON_VALUES:,} JSON values. "
                "Send the video's windows in parts, or run `mcn adapt`.",
                "upload_too_large",
            )

    value_count = 0
    check_size(int(request.headers.get("content-length", 0)), value_count)
    async with aclosing(iter_body(request, service.settings)) as blocks:
        async for block in blocks:
            value_count += block.count(b",") + block.count(b"[") + block.count(b"{")
            check_size(body.size + len(block), value_count)
            await body.write(block)


def _create_timeline(source: bytes | Path, model: ServedModel) -> Timeline:
    try:
        body = AdaptRequest.model_validate_json(source if isinstance(source, bytes) else source.read_bytes())
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        location = f"`{'.'.join(map(str, first['loc']))[:200]}`" if first["loc"] else "The body"
        message = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{location}: {message}.", "invalid_option") from None
    info = ModelInfo(name=model.spec.name, version=model.version)
    return Timeline(body, _load_base_model(model), info)


def _load_base_model(model: ServedModel) -> BaseModelInfo:
    with _base_model_lock:
        if model.version not in _base_model_cache:
            _base_model_cache.clear()
            _base_model_cache[model.version] = BaseModelInfo.from_file(_read_served_file(model))
        return _base_model_cache[model.version]


async def _relabel(timeline: Timeline, model: ServedModel) -> AdaptResponse:
    prompts = timeline.list_prompts()
    scorer = await model.call_in_thread(create_prompt_scorer, prompts, False) if prompts else None
    return await asyncio.to_thread(timeline.relabel, scorer)


def _build_model_file(timeline: Timeline, model: ServedModel) -> bytes:
    assert timeline.head
    file = _read_served_file(model)
    append_head(
        file.model, timeline.head, timeline.head.build_spec(file.spec.base or file.spec, ADAPTED_NAME)
    )
    return file.model.SerializeToString()


def _read_served_file(model: ServedModel) -> ModelFile:
    """Reads the model's file again, or its backup if the file has been replaced."""
    for path in (model.path, WatchedFile(model.path).backup_path):
        with suppress(ModelError):
            if (file := read_model(path)).digest.startswith(model.version):
                return file
    raise ModelError(f"The file of model version {model.version} has been replaced or removed. Try again.")
