"""The routes."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

import opcost
from opcost.errors import InputError
from opcost.files.config_file import parse_config
from opcost.report.html import STYLE_FILE
from opcost.web.asking import RefusedError, read_flags
from opcost.web.estimator import Estimator
from opcost.web.forms import FORMS, Form
from opcost.web.guard import guard, read_body, refusal_response
from opcost.web.jobs import KEPT_JOBS, MAX_JOB_MINUTES, MAX_RUNNING_JOBS, Jobs
from opcost.web.replies import Job, Refusal, Reply, Upload
from opcost.web.schemas import page_description, request_schema
from opcost.web.uploads import MAX_UPLOAD_BYTES, MAX_UPLOADS, Uploads

_STATIC = Path(__file__).with_name("static")
_MAX_QUESTION_BYTES = 2**18
_DESCRIPTION = (
    "A question is a JSON object of its command's flags, with underscores. Estimates answer at once; simulations, plans"
    f" and the rare slow estimate answer 202 with a job to ask after. {MAX_RUNNING_JOBS} jobs run at a time, for up to"
    f" {MAX_JOB_MINUTES} minutes each, and the last {KEPT_JOBS} are kept. Files are uploaded first: the last"
    f" {MAX_UPLOADS} are kept, of up to {MAX_UPLOAD_BYTES // 2**20} MiB each."
)
_FILE_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}


def _refusals(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Refusal} for status in statuses}


async def _json_object(request: Request) -> dict[str, object]:
    try:
        body = json.loads(await read_body(request, _MAX_QUESTION_BYTES))
        json.dumps(body, ensure_ascii=False).encode()  # JSON can spell half a character, which no reply could quote
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise RefusedError("the body must be a JSON object of flags.")
    return body


def _add_question(app: FastAPI, form: Form, estimator: Estimator, jobs: Jobs, uploads: Uploads) -> None:
    async def ask(request: Request, response: Response) -> Reply | Job:
        flags = await run_in_threadpool(read_flags, form.question, await _json_object(request), uploads)
        reply = None if form.action else await run_in_threadpool(estimator.reply_to, form, flags)
        if isinstance(reply, Refusal):
            raise RefusedError(reply.message, reply.field)
        if reply is None:
            response.status_code = 202
        return reply or jobs.start(form, flags)

    body = {"required": True, "content": {"application/json": {"schema": request_schema(form.question)}}}
    app.post(
        form.path,
        name=form.name,
        operation_id=form.name,
        summary=f"opcost {form.command}",
        description=f"{form.title} {form.choice}".strip(),
        status_code=202 if form.action else 200,
        responses={202: {"model": Job}, **({} if form.action else {200: {"model": Reply}}), **_refusals(413, 422, 429)},
        openapi_extra={"requestBody": body},
    )(ask)


def _add_jobs(app: FastAPI, jobs: Jobs) -> None:
    @app.get("/api/jobs/{job_id}", responses=_refusals(404))
    async def get_job(job_id: str) -> Job:
        """Its progress, and in the end its reply or refusal."""
        return jobs.get(job_id)

    @app.delete("/api/jobs/{job_id}", responses=_refusals(404))
    async def cancel_job(job_id: str) -> Job:
        return jobs.cancel(job_id)


def _add_files(app: FastAPI, uploads: Uploads) -> None:
    @app.put("/api/uploads/{name}", responses=_refusals(413), openapi_extra=_FILE_BODY)
    async def upload(name: str, request: Request) -> Upload:
        """A model's config.json, a GPU's spec, a trace, a table of lengths or a day's load."""
        return Upload(id=uploads.add(name, await read_body(request, MAX_UPLOAD_BYTES)))

    @app.post("/api/configs", responses=_refusals(413, 422), openapi_extra=_FILE_BODY)
    async def read_config(request: Request) -> dict[str, list[str]]:
        """The flags in a YAML file such as --config takes."""
        return parse_config(await read_body(request, _MAX_QUESTION_BYTES), Path("the config"))


def _add_page(app: FastAPI, description: dict[str, Any]) -> None:
    app.get("/", include_in_schema=False)(lambda: FileResponse(_STATIC / "index.html"))
    app.get("/report.css", include_in_schema=False)(lambda: FileResponse(STYLE_FILE))
    app.get("/api/forms", include_in_schema=False)(lambda: description)
    app.mount("/static", StaticFiles(directory=_STATIC))


def create_app(predictor: str | None) -> FastAPI:
    """It keeps uploads in the working directory, which must be its own."""
    estimator, jobs, uploads = Estimator(predictor), Jobs(predictor), Uploads()

    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        yield
        jobs.cancel_all()

    # FastAPI's pages for the API would load their scripts from another site.
    app = FastAPI(
        title="opcost",
        version=opcost.__version__,
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
    )
    app.middleware("http")(guard)
    app.add_exception_handler(RefusedError, refusal_response)
    app.add_exception_handler(InputError, lambda request, error: refusal_response(request, RefusedError(str(error))))
    for form in FORMS.values():
        _add_question(app, form, estimator, jobs, uploads)
    _add_jobs(app, jobs)
    _add_files(app, uploads)
    _add_page(app, page_description(estimator.context))
    return app
