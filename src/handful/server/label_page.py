"""The routes of the labelling page: its HTML, its images and its private JSON API."""

import inspect
import json
import logging
import secrets
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, make_dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import BaseRoute, Route

from handful.labelling import cards
from handful.labelling.annotation_state import count_class_labels, find_labelled_keys
from handful.labelling.annotations import ChangeSet, ConflictError
from handful.labelling.result_export import (
    export_results,
    get_default_table_path,
    get_sibling_path,
)
from handful.labelling.session import LabellingSession
from handful.outputs.html_rendering import (
    format_heat_gradient,
    render_heat_overlay,
    render_page,
    render_thumbnail,
)
from handful.outputs.shell_commands import format_command
from handful.server.messages import describe_export, describe_spot_check, describe_stopping_status
from handful.utils.errors import UnreadableImage, to_handful_error
from handful.utils.hardware import get_core_count

logger = logging.getLogger(__name__)

type CardCount = Annotated[int, msgspec.Meta(ge=1, le=1000)]

_MAX_SIDE_BY_SIZE = {"small": 480, "large": 2048}
_MAX_DISPLAYED_ERRORS = 100
# Decoding a whole page of large photos concurrently would take gigabytes of memory.
_MAX_CONCURRENT_DECODES = 4


class LabelPage:
    """The web application of a labelling session.

    Args:
        table_path, copy_directory: The output paths. None selects a sibling of the model directory.
        scan_errors: The error messages from discovering the image files.
        translate_error: Replaces the backticked parameters in an error message with the names
            that the user knows, such as command-line options.

    Attributes:
        exported_revision: The annotation revision of the last export; None before the first.
    """

    def __init__(
        self,
        session: LabellingSession,
        table_path: Path | None,
        copy_directory: Path | None,
        scan_errors: list[str],
        translate_error: Callable[[str], str],
    ) -> None:
        self._session = session
        self._model_directory = session.repository.directory
        self._table_path = table_path
        self._copy_directory = copy_directory or get_sibling_path(self._model_directory, "-sorted")
        self._scan_errors = scan_errors
        self._translate_error = translate_error
        self._export_status: dict[str, Any] | None = None
        self._export_lock = threading.Lock()
        self._decode_semaphore = threading.Semaphore(min(_MAX_CONCURRENT_DECODES, get_core_count()))
        self.exported_revision: int | None = None

    def create_routes(self) -> list[BaseRoute]:
        """Return the routes. The path of an API method is its name."""
        api_methods: list[Callable[..., Any]] = [
            self.get_state,
            self.apply_changes,
            self.rename_class,
            self.resolve_class_name,
            self.get_next_batch,
            self.list_cards,
            self.find_neighbours,
            self.confirm_label,
            self.start_spot_check,
            self.cancel_spot_check,
            self.get_output_paths,
            self.start_export,
        ]
        return [
            Route("/", self._send_page),
            Route("/image/{size}/{key}", self._send_image),
            Route("/heat/{key}/{width:int}/{height:int}", self._send_heat_overlay),
            *(_create_api_route(method, self._translate_error) for method in api_methods),
        ]

    def get_state(self, keys: list[str]) -> dict[str, Any]:
        """Return the session's status, and the annotations and predictions of visible `keys`."""
        session = self._session
        pool = session.pool
        with session.lock:
            annotations = session.state.get_annotations()
            classes = session.state.classes
            revision = session.state.revision
            visible_annotations = {key: session.state.get_annotation(key) for key in keys}
        labelled_keys = find_labelled_keys(annotations)
        example_counts = count_class_labels(annotations)
        first_keys = {annotation.label: key for key, annotation in reversed(annotations.items())}
        predicted_counts = cards.count_predictions(session, labelled_keys)
        encoded_rows = pool.get_encoded_rows()
        unread_count = pool.unread_count
        predictions = session.predictions
        spot_check = session.get_spot_check()
        spot_check_keys = spot_check.list_remaining_keys(annotations) if spot_check else []
        spot_check_result = None
        if spot_check and not spot_check_keys:
            result = spot_check.compute_result(annotations, classes)
            spot_check_result = describe_spot_check(result)._asdict()
        status = session.assess_progress(predictions)
        error = pool.failure or session.update_error
        read_errors = [*self._scan_errors, *pool.errors.values()]
        session.predictor.prioritize_images(keys)
        return {
            "revision": revision,
            "annotations": visible_annotations,
            "predictions": cards.get_prediction_fields(session, keys),
            "goodClass": session.get_good_class(),
            "hasHeatMaps": bool(predictions and predictions.model.predictor.patch_scorer),
            "hasPredictions": predictions is not None,
            "classes": [
                {
                    "name": name,
                    "exampleCount": example_counts[name],
                    "predictedCount": predicted_counts[name],
                    "thumbnailKey": first_keys.get(name),
                }
                for name in classes
            ],
            "countsByKind": Counter(annotation.kind for annotation in annotations.values()),
            "unknownCount": predicted_counts[None],
            "labelIssueCount": len(cards.find_label_issues(session)),
            "labelledCount": len(labelled_keys & encoded_rows.keys()),
            "imageCount": len(encoded_rows) + unread_count,
            "unreadCount": unread_count,
            "laterStageCount": pool.priority_queue_length,
            "unscoredCount": (
                len(session.predictor.find_outdated_rows(predictions.model)) if predictions else 0
            ),
            "stoppingStatus": {
                **describe_stopping_status(status)._asdict(),
                "accuracy": status.accuracy,
                "mayStop": status.may_stop,
            },
            "spotCheckKeys": spot_check_keys,
            "spotCheckResult": spot_check_result,
            "error": self._translate_error(error) if error else None,
            "readErrorCount": len(read_errors),
            "readErrors": read_errors[:_MAX_DISPLAYED_ERRORS],
            "exportStatus": self._export_status,
        }

    def apply_changes(self, changes: ChangeSet, keys: list[str]) -> dict[str, Any]:
        return {"undo": self._session.apply_changes(changes), "state": self.get_state(keys)}

    def rename_class(self, old: str, new: str, merge: bool, keys: list[str]) -> dict[str, Any]:
        undo = self._session.rename_class(old, new, merge=merge)
        return {"undo": undo, "state": self.get_state(keys)}

    def resolve_class_name(self, text: str, renamed_class: str) -> str:
        """Return the name that a rename to `text` would give, which may be another class's."""
        with self._session.lock:
            return self._session.state.resolve_class_name(text, excluded_class=renamed_class)

    def get_next_batch(self, count: CardCount) -> dict[str, Any]:
        """Return the next images. A spot check's come first, without predictions, to avoid bias."""
        session = self._session
        spot_check = session.get_spot_check()
        if spot_check and (keys := spot_check.list_remaining_keys(session.get_annotations())):
            return {"cards": cards.create_cards(session, keys[:count]), "isSpotCheck": True}
        return {"cards": cards.select_next_cards(session, count), "isSpotCheck": False}

    def list_cards(
        self, annotated: bool, query: cards.CardQuery, count: CardCount
    ) -> dict[str, Any]:
        """Return up to `count` matches among the `annotated` images, or among the predictions."""
        list_matches = cards.list_annotated_cards if annotated else cards.list_predicted_cards
        matches, match_count = list_matches(self._session, query, count)
        return {"cards": matches, "remainingCount": match_count - len(matches)}

    def find_neighbours(self, key: str) -> list[cards.Card]:
        return cards.find_nearest_cards(self._session, key)

    def confirm_label(self, key: str) -> None:
        self._session.confirm_label(key)

    def start_spot_check(self) -> None:
        self._session.start_spot_check()

    def cancel_spot_check(self) -> None:
        self._session.cancel_spot_check()

    def get_output_paths(self) -> dict[str, str]:
        return {
            "model": str(self._model_directory.absolute()),
            "table": str(self._get_table_path().absolute()),
            "copies": str(self._copy_directory.absolute()),
            "command": format_command("predict", self._model_directory, "MORE-IMAGES"),
        }

    def start_export(self, copies: bool) -> None:
        """Write the results in a background thread. `get_state` reports the outcome."""
        if not (self._export_status and self._export_status["isRunning"]):
            self._export_status = {"isRunning": True}
            threading.Thread(target=self._run_export, args=[copies], daemon=True).start()

    def write_results(self, *, copies: bool) -> tuple[list[str], list[str]]:
        """Export the results. Return the summary messages and the errors of the omitted files."""
        with self._export_lock:
            copy_directory = self._copy_directory if copies else None
            table_path = self._get_table_path()
            summary = export_results(self._session, table_path, copy_directory)
            self.exported_revision = self._session.state.revision
        messages = describe_export(summary, self._model_directory, table_path)
        logger.info("%s", "\n".join(messages))
        return messages, [*self._scan_errors, *summary.errors]

    def _get_table_path(self) -> Path:
        return self._table_path or get_default_table_path(self._session)

    def _run_export(self, copies: bool) -> None:
        try:
            messages, errors = self.write_results(copies=copies)
            self._export_status = {"isRunning": False, "messages": messages, "fileErrors": errors}
        except Exception as error:
            message = self._translate_error(str(to_handful_error(error) or repr(error)))
            self._export_status = {"isRunning": False, "error": message}

    def _send_page(self, request: Request) -> Response:
        nonce = secrets.token_urlsafe(16)
        policy = (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
            "img-src 'self' data:; connect-src 'self'; base-uri 'none'; form-action 'none'"
        )
        content = render_page(
            "label.html",
            package="handful.server",
            nonce=nonce,
            model_name=self._model_directory.absolute().name,
            heat_gradient=format_heat_gradient(),
        )
        return HTMLResponse(content, headers={"Content-Security-Policy": policy})

    def _send_image(self, request: Request) -> Response:
        key = request.path_params["key"]
        max_side = _MAX_SIDE_BY_SIZE.get(request.path_params["size"])
        if not (max_side and (path := self._session.get_path(key))):
            return PlainTextResponse("Image not found.", 404)
        try:
            with self._decode_semaphore:
                content = render_thumbnail(
                    path, max_side, self._session.pool.encoder.depth_scale, key
                )
        except UnreadableImage as error:
            return PlainTextResponse(str(error).encode(errors="replace"), 410)
        headers = {"Cache-Control": "private, max-age=86400"}
        return Response(content, media_type="image/jpeg", headers=headers)

    def _send_heat_overlay(self, request: Request) -> Response:
        size = (request.path_params["width"], request.path_params["height"])
        patch_score = self._session.predictor.get_patch_score(request.path_params["key"])
        if patch_score is None or not 0 < min(size) <= max(size) <= _MAX_SIDE_BY_SIZE["large"]:
            return PlainTextResponse("Heat map not found.", 404)
        return Response(render_heat_overlay(patch_score.heat_map, size), media_type="image/png")


def _create_api_route(method: Callable[..., Any], translate_error: Callable[[str], str]) -> Route:
    """Return a POST route that validates the JSON body against the parameters of `method`."""
    parameters = inspect.signature(method).parameters.values()
    arguments_type = make_dataclass(
        "Arguments", [(parameter.name, parameter.annotation) for parameter in parameters]
    )

    def call_method(body: bytes) -> Response:
        try:
            arguments: Any = msgspec.convert(json.loads(body), arguments_type)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            return _create_json_response({"error": f"The request is malformed: {error}."}, 400)
        try:
            return _create_json_response(method(**vars(arguments)))
        except Exception as error:
            if (handful_error := to_handful_error(error)) is None:
                raise
            status_code = 409 if isinstance(error, ConflictError) else 422
            return _create_json_response(
                {"error": translate_error(str(handful_error))}, status_code
            )

    async def handle_request(request: Request) -> Response:
        return await run_in_threadpool(call_method, await request.body())

    return Route(f"/{method.__name__}", handle_request, methods=["POST"])


def _create_json_response(value: Any, status_code: int = 200) -> Response:
    """Encode `value` as ASCII JSON, which can also represent file names that are not UTF-8."""
    return Response(json.dumps(value, default=asdict), status_code, media_type="application/json")
