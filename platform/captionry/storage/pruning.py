"""Listing and pruning the entries of a store."""

import fnmatch
import logging
import re
import time
from collections import defaultdict
from typing import Any

from captionry.storage.leases import freeze_leases
from captionry.storage.paths import PARTIAL_SUFFIX, FileStat, Location, PathLike, find_store
from captionry.storage.result_cache import REGISTRY_KEY
from captionry.utils.errors import CaptionryError

logger = logging.getLogger(__name__)

# Only paths that match these patterns are listed or deleted, so other files in the directory are safe.
_ENTRY_FILE = re.compile(
    r"((?:features|captions|readings)/[0-9a-f]{24}|stages/[a-z]+-[0-9a-f]{24}|scratch/[0-9a-f]{32})/(.+)"
)
_PREDICTIONS_ENTRY = re.compile(r"(?:train|val|test|all)-[0-9a-f]{24}\.json")  # one file each
_UNFINISHED_CATEGORIES = ("unfinished", "scratch")
_SECONDS_PER_DAY = 86_400


def list_store(uri: PathLike | None = None) -> list[dict[str, Any]]:
    """Return each entry's `name`, category (`about`), size (`bytes`), and age since its last write (`days`)."""
    return [_describe_entry(name, files) for name, files in _list_entries(_find_existing_store(uri)).items()]


def prune_store(uri: PathLike | None = None, include_finished: bool = False, days: float = 1) -> list[dict[str, Any]]:
    """Delete entries that have not been written for `days` and that no running command uses, and return them."""
    store = _find_existing_store(uri)
    deleted = []
    leased_count = 0
    with freeze_leases(store) as leased_patterns:
        has_image_results = False
        for name, files in _list_entries(store).items():
            entry = _describe_entry(name, files)
            is_prunable = entry["days"] >= days and (include_finished or entry["about"] in _UNFINISHED_CATEGORIES)
            if name == f"readings/{REGISTRY_KEY}" and has_image_results:  # it maps images to those results
                is_prunable = False
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in leased_patterns):
                leased_count += is_prunable
            elif is_prunable:
                _delete_entry(store / name)
                deleted.append(entry)
            else:
                for file, stat in files.items():
                    if file.endswith(PARTIAL_SUFFIX) and _get_age_days(stat) >= days:
                        (store / name / file).delete()
            if entry["about"] in ("features", "captions") and entry not in deleted:  # listed before the readings
                has_image_results = True
    if leased_count:
        logger.info(f"Entries kept because a running command uses them: {leased_count:,}")
    return deleted


def _delete_entry(entry: Location) -> None:
    if entry.is_file():
        entry.delete()
    else:
        (entry / "result.json").delete()  # first, so that a partly deleted stage is not read as finished
        entry.delete_directory()


def _find_existing_store(uri: PathLike | None) -> Location:
    store = find_store(uri)
    if not store.is_directory():
        raise CaptionryError(f"There is no store at {store}. Specify one with --store.")
    return store


def _list_entries(store: Location) -> dict[str, dict[str, FileStat]]:
    """Return the files of each entry, by entry name."""
    entries: dict[str, dict[str, FileStat]] = defaultdict(dict)
    for kind in ("features", "captions", "readings", "stages", "scratch"):
        for path, stat in sorted((store / kind).list_files().items()):
            match = _ENTRY_FILE.fullmatch(f"{kind}/{path}")
            if match:
                entries[match[1]][match[2]] = stat
    for name, stat in sorted((store / "predictions").list_files().items()):
        if _PREDICTIONS_ENTRY.fullmatch(name):
            entries[f"predictions/{name}"][name] = stat
    return entries


def _describe_entry(name: str, files: dict[str, FileStat]) -> dict[str, Any]:
    category = name.partition("/")[0]
    if category == "stages":
        category = "finished" if "result.json" in files else "unfinished"
    byte_count = sum(stat.size for stat in files.values())
    age_days = min(map(_get_age_days, files.values()))
    return {"name": name, "about": category, "bytes": byte_count, "days": age_days}


def _get_age_days(stat: FileStat) -> float:
    return max(0, time.time() - stat.modified_ns / 1e9) / _SECONDS_PER_DAY
