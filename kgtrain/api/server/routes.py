"""The addresses of the API, with what each takes and its limits."""

import math
from collections.abc import Awaitable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, FastAPI, Query, Request, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kgtrain import __version__
from kgtrain.api import MEASURES, PATHS, TOP
from kgtrain.api.predict import PredictRequest, QueryRequest, SimilarRequest
from kgtrain.api.server.guard import MOST_AT_ONCE, MOST_BYTES
from kgtrain.api.server.service import Answer, Service
from kgtrain.config.reading import Reading
from kgtrain.config.spec import ENTITIES, RELATIONS
from kgtrain.core.errors import KgtrainError, UnknownName
from kgtrain.inference import browsing
from kgtrain.inference.context import Context
from kgtrain.inference.predict import Predictor
from kgtrain.inference.questions import ids_named, whole_triples
from kgtrain.inference.shortlists import Options

MOST_ROWS, MOST_QUERIES, MOST_CANDIDATES, MOST_CONDITIONS = 1000, 100, 10_000, 8
_LONGEST_NAME, _LONGEST_SEARCH, _MOST_PATHS = 10_000, 200, 10
_STATIC = Path(__file__).with_name("static")
_ABOUT = f"""Every answer names the model that gave it, and has the labels of the names in its \
facts. An unknown name gets a 404 with suggestions, and a malformed request a 422. A request may \
have {MOST_BYTES:,} bytes, and {MOST_AT_ONCE} requests may be in progress."""


def _names(most: int) -> Any:
    one_or_more = BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given)
    return Annotated[list[Name], Field(min_length=1, max_length=most), one_or_more]


def _example(**fields: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [fields]})


Name = Annotated[str, Field(max_length=_LONGEST_NAME)]
Top = Annotated[int, Field(ge=1, le=MOST_ROWS, description="The number of rows.")]
Triple = tuple[Name, Name, Name]
Names: Any = _names(MOST_QUERIES)
Candidates: Any = _names(MOST_CANDIDATES)


class Asked(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class Search(Asked):
    text: str = Field("", max_length=_LONGEST_SEARCH, description="Words of a label or a name.")
    relations: bool = Field(False, description="Look among the relations.")
    top: Top = TOP


class Entity(Asked):
    name: Name = Field(description="A name, or a label that only one entity has.")
    top: Top = TOP


class Listing(Asked):
    top: Top = TOP
    candidates: Candidates | None = Field(None, description="Only these may be answers.")
    type: Names | None = Field(None, description="Only entities of these types may be answers.")


class Predict(Listing):
    model_config = _example(head="NAME", relation="NAME", top=3)
    head: Names | None = Field(None, description="One name or several, as for the other parts.")
    relation: Names | None = None
    tail: Names | None = None
    include_known: bool = Field(False, description="Keep known facts among the answers.")
    symmetric: bool = Field(False, description="A known fact holds in both directions.")
    exact: bool = Field(False, description="Do not use the model's index.")
    explain: bool = Field(
        False, description=f"Add rules and paths, to {MOST_QUERIES} rows at most."
    )
    paths: int | None = Field(None, ge=1, le=_MOST_PATHS, description=f"For each row: {PATHS}.")

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        self.explain |= self.paths is not None
        counts = [len(part) for part in (self.head, self.relation, self.tail) if part]
        if len(counts) < 2:
            raise ValueError("give two or three of head, relation and tail")
        if math.prod(counts) > MOST_QUERIES:
            raise ValueError(f"the names may make {MOST_QUERIES} combinations")
        if self.explain and self.top > MOST_QUERIES:
            raise ValueError(f"with explain, top may be {MOST_QUERIES}")
        return self


class Compound(Listing):
    model_config = _example(where=[["?x", "NAME", "NAME"]], top=3)
    where: list[Triple] = Field(min_length=1, description="A variable begins with ?.")
    without: list[Triple] = Field([], description="Links that must not hold.")
    select: Name | None = Field(None, description="The answer's variable, if not the first.")
    skip_known: bool = Field(False, description="Leave out answers whose links are all known.")

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        if len(self.where) + len(self.without) > MOST_CONDITIONS:
            raise ValueError(f"a query may have {MOST_CONDITIONS} conditions")
        return self


class Score(Asked):
    model_config = _example(triples=[["NAME", "NAME", "NAME"]])
    triples: list[Triple] = Field(min_length=1, max_length=MOST_QUERIES)


class Similar(Listing):
    model_config = _example(name="NAME", top=3)
    name: Names | None = Field(None, description="One name, or several, whose mean is taken.")
    vector: list[float] | None = Field(None, description="Instead of a name.")
    relations: bool = Field(False, description="Look among the relations.")
    measure: Literal[MEASURES] = "cosine"  # type: ignore[valid-type]
    exact: bool = Field(False, description="Do not use the model's index.")


class Vectors(Asked):
    names: Names
    relations: bool = Field(False, description="They are relations.")


def application(service: Service) -> FastAPI:
    # FastAPI's own pages would load their scripts from another site.
    app = FastAPI(
        title="kgtrain", version=__version__, description=_ABOUT, docs_url=None, redoc_url=None
    )
    app.include_router(_api(service))
    app.mount("/static", StaticFiles(directory=_STATIC))

    @app.get("/api/health")
    async def health() -> Answer:
        """Whether the server is up, and with which model. It needs no token."""
        return {"status": "ok", "model": service.identity}

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_STATIC / "index.html")

    @app.exception_handler(KgtrainError)
    async def refused(_: Request, error: KgtrainError) -> JSONResponse:
        if isinstance(error, UnknownName):
            return JSONResponse({"detail": str(error), "suggestions": error.suggestions}, 404)
        return JSONResponse({"detail": str(error)}, 422)

    @app.exception_handler(RequestValidationError)
    async def malformed(request: Request, error: RequestValidationError) -> JSONResponse:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"][1:] or first["loc"]))[:100]
        reason = f"{ascii(place)[1:-1]}: {first['msg'].removeprefix('Value error, ')}"
        if isinstance(first.get("input"), bytes):
            reason = "send JSON, with the header Content-Type: application/json"
        return JSONResponse({"detail": reason}, 422)

    return app


def _api(service: Service) -> APIRouter:
    token = HTTPBearer(auto_error=False)  # only to describe it: the guard has checked it
    api = APIRouter(prefix="/api", dependencies=[Security(token)])

    async def sent(answer: Awaitable[Answer]) -> JSONResponse:
        return JSONResponse(await answer)  # FastAPI's own encoder takes longer than a prediction

    @api.get("/model")
    async def model() -> JSONResponse:
        """The model's kind and its sizes."""

        def work(context: Context) -> Answer:
            graph, settings = context.graph, context.model.settings
            sizes = {"entities": len(graph.entities), "relations": len(graph.relations)}
            return {"model_name": settings.model_name, **sizes, "triples": graph.counts}

        return await sent(service.answer(work, is_lookup=True))

    @api.get("/search")
    async def search(asked: Annotated[Search, Query()]) -> JSONResponse:
        """Entities or relations, by their labels and names. With no text: those of most facts."""

        def work(context: Context) -> Answer:
            return {"rows": browsing.search(context.graph, asked.text, asked.relations, asked.top)}

        return await sent(service.answer(work, is_lookup=True))

    @api.get("/entity")
    async def entity(asked: Annotated[Entity, Query()]) -> JSONResponse:
        """An entity's known facts, with the top ones of each relation."""
        return await sent(service.answer(lambda c: browsing.facts_of(c, **dict(asked)), True))

    @api.get("/missing")
    async def missing(asked: Annotated[Entity, Query()]) -> JSONResponse:
        """An entity's likeliest missing facts, over the relations that it or like ones have."""
        return await sent(
            service.answer(lambda c: {"rows": browsing.missing_facts(c, **dict(asked))})
        )

    @api.post("/predict")
    async def predict(asked: Predict) -> JSONResponse:
        """The rows of kgtrain predict. Leave out the part that you ask for."""
        request = PredictRequest(reading=Reading(), **asked.model_dump(exclude_unset=True))
        return await sent(service.predict(request))

    @api.post("/query")
    async def query(asked: Compound) -> JSONResponse:
        """The rows of kgtrain query, for a question of several conditions."""
        request = QueryRequest(reading=Reading(), **dict(asked))
        return await sent(service.answer(lambda context: {"rows": request.rows(context)}))

    @api.post("/score")
    async def score(asked: Score) -> JSONResponse:
        """A row for each (head, relation, tail) triple, with its score, rank and probability."""

        def work(context: Context) -> Answer:
            questions = whole_triples(context.graph, asked.triples)
            return {
                "rows": [own[0] for own in Predictor([context], questions, Options(1)).answers()]
            }

        return await sent(service.answer(work))

    @api.post("/similar")
    async def similar(asked: Similar) -> JSONResponse:
        """The rows of kgtrain similar."""
        request = SimilarRequest(reading=Reading(), **dict(asked))
        return await sent(service.answer(lambda context: {"rows": request.rows(context)}))

    @api.post("/vectors")
    async def vectors(asked: Vectors) -> JSONResponse:
        """A vector for each name."""

        def work(context: Context) -> Answer:
            rows = context.model.vectors[RELATIONS if asked.relations else ENTITIES]
            return {
                "vectors": rows[ids_named(context.graph, asked.names, asked.relations)].tolist()
            }

        return await sent(service.answer(work))

    return api
