"""POST /predict."""

from contextlib import closing
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from mcn.model.options import PredictionOptions
from mcn.model.schemas import HeatmapFormat, PredictResponse
from mcn.service import metrics
from mcn.service.api import responses
from mcn.service.api.adapt import preload_base_model, require_embedding
from mcn.service.api.errors import describe_error_responses
from mcn.service.api.uploads import Upload
from mcn.service.pipeline import PredictionJob
from mcn.service.state import ExitStackDependency, ServiceDependency

FILE_SCHEMA = {"type": "string", "format": "binary"}
FORM_SCHEMA = {
    "type": "object",
    "additionalProperties": False,
    "properties": {
        "video": FILE_SCHEMA | {"description": "A video or an image."},
        "frames": {
            "type": "array",
            "items": FILE_SCHEMA,
            "default": [],  # Otherwise Swagger UI sends a placeholder part beside `video`.
            "description": "Or JPEG or PNG frames, in order.",
        },
        "gaze": FILE_SCHEMA | {"description": "Measured gaze: a CSV with the columns time, x and y."},
    },
}
BODY_CONTENT = {
    "multipart/form-data": {"schema": FORM_SCHEMA},
    "application/octet-stream": {"schema": FILE_SCHEMA},
}
NON_JSON_CONTENT = {
    responses.NDJSON: {
        "schema": {"type": "string", "description": "A StartEvent, ChunkLines and an EndEvent."}
    },
    responses.CSV: {"schema": {"type": "string", "description": "The gaze table."}},
}
ERROR_DESCRIPTIONS = {
    400: "The form is malformed.",
    406: "`Accept` allows none of the response formats.",
    408: "The upload is too slow.",
    413: "The upload, the video or the response exceeds a limit.",
    422: "The video, the gaze file or an option cannot be used.",
    503: "The server is busy, or its model or disk is failing. Try again after `Retry-After` seconds.",
}

router = APIRouter()


class PredictQuery(BaseModel, extra="forbid"):
    heatmap: HeatmapFormat = Field("png", description="The format of each frame's heatmap.")
    rotate: int | None = Field(
        None, multiple_of=90, description="Degrees clockwise, in place of the file's own tag."
    )
    action: str | None = Field(None, description="Predict gaze for this action.")
    labels: list[str] = Field([], description="The only actions that can occur. Repeat it for each.")
    prompts: list[str] = Field(
        [], description="An action as free text, in place of the model's labels. Repeat it for each."
    )
    prompt_embeddings: bool = Field(
        False, description="Streamed lines also carry what prompts are scored against."
    )
    fps: float | None = Field(None, description="The frame rate of `frames`. The default is 24.")
    tables: bool = Field(False, description="Streamed lines also carry the gaze and actions CSV tables.")
    embeddings: bool = Field(False, description="Streamed lines also carry an embedding, for POST /adapt.")


@router.post(
    "/predict",
    summary="Actions and gaze for a video",
    responses={
        200: {"model": PredictResponse, "content": NON_JSON_CONTENT},
        **describe_error_responses(ERROR_DESCRIPTIONS),
    },
    openapi_extra={"requestBody": {"required": True, "content": BODY_CONTENT}},
)
async def predict(
    request: Request,
    query: Annotated[PredictQuery, Query()],
    service: ServiceDependency,
    stack: ExitStackDependency,
) -> Response:
    media_type = responses.negotiate_media_type(request.headers.get("accept", ""))
    options = PredictionOptions(
        None,
        query.action,
        query.labels,
        query.rotate,
        query.heatmap,
        prompts=query.prompts or None,
        prompt_embeddings=query.prompt_embeddings,
    )
    upload = stack.enter_context(closing(Upload(query.fps)))
    job = PredictionJob(service, options, upload)
    request.state.model = job.model_version
    if query.embeddings:
        require_embedding(job.model)
        preload_base_model(job.model)
    await stack.enter_async_context(service.admission.acquire_slot(request.state.client_activity))
    await job.load_prompts()
    with metrics.STAGE_SECONDS.labels("upload").time():
        await upload.receive(request, service.settings)
    return responses.build_response(
        job, media_type, request, query.tables, query.embeddings, service.settings.max_reply_mb
    )
