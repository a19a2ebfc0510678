"""What the API sends back."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field


class Refusal(BaseModel):
    message: Annotated[str, Field(description="The cause, and the remedy if there is one.")]
    field: Annotated[str | None, Field(description="The flag that it is about.")] = None


class Figure(BaseModel):
    label: str
    value: str
    range: Annotated[str, Field(description="The 90% range. Blank for an exact figure.")]


class Reply(BaseModel):
    result: Annotated[dict[str, Any], Field(description="What the command prints with --json.")]
    title: str
    lead: Annotated[str, Field(description="The answer in words.")]
    figures: Annotated[list[Figure], Field(description="The results that matter most, as they are shown.")]
    rests_on: str
    notes: list[str]
    html: Annotated[str, Field(description="The report's tables and charts.")]
    command: Annotated[str, Field(description="The command line that gives the same answer.")]
    link: Annotated[str, Field(description="The address of the page that gives it, from the server's root.")]
    files: Annotated[dict[str, str], Field(description="The config, the rows as CSV and the report, by file name.")]


class Progress(BaseModel):
    text: str
    share: Annotated[float, Field(description="Of the present stage, from 0 to 1.")]


class Job(BaseModel):
    id: str
    state: Literal["running", "answered", "refused", "cancelled"] = "running"
    progress: Progress | None = None
    reply: Reply | None = None
    refusal: Refusal | None = None


class Upload(BaseModel):
    id: Annotated[str, Field(description="It stands for the file in a question.")]
