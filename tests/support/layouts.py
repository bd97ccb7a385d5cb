"""One small dataset, serialized in every supported layout."""

import csv
import io
import json
import tarfile

import pyarrow as pa
from pyarrow import parquet

from support.factories import build_noise_image, encode_image

CAPTIONS = {
    "a dog.jpg": ['A dog, "Rex", runs; fast | far', "NA"],
    "Caf\u00e9.JPG": ["12", "null"],
    "\u72ac.png": ["\u4e00\u53ea\u72d7\u3002", "\u0643\u0644\u0628 #1 runs"],
    "007.jpg": ["it's 5\" long", "=1+1"],
}
SPLITS = dict(zip(CAPTIONS, ("train", "train", "val", "test"), strict=True))
IMAGES = {name: encode_image(build_noise_image(seed=seed)) for seed, name in enumerate(CAPTIONS)}
ROWS = [(name, caption) for name, captions in CAPTIONS.items() for caption in captions]


def encode_content(content):
    return content.encode() if isinstance(content, str) else content


def write_files(directory, files):
    """Write `files`, which maps relative paths to text or bytes, and return `directory`."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_content(content))
    return directory


def encode_csv(rows, delimiter=",", **options):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return buffer.getvalue()


def encode_json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def encode_parquet(records, **options):
    buffer = pa.BufferOutputStream()
    parquet.write_table(pa.Table.from_pylist(records), buffer, **options)
    return buffer.getvalue().to_pybytes()


def encode_tar_members(members):
    """Return a tar of `members`, which are pairs of a name and text or bytes, and may repeat a name."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in members:
            data = encode_content(content)
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def encode_tar(files):
    return encode_tar_members(files.items())


def encode_coco(names, **annotation_fields):
    images = [{"id": image_id, "file_name": name} for image_id, name in enumerate(names)]
    annotations = [
        {"image_id": image_id, "caption": caption, **annotation_fields}
        for image_id, name in enumerate(names)
        for caption in CAPTIONS[name]
    ]
    return json.dumps({"images": images, "annotations": annotations}, ensure_ascii=False, indent=1)


def _build_split_files(path_template, encode_split):
    """Return one file for each split, with the content `encode_split(image_names)`."""
    files = {}
    for split in ("train", "val", "test"):
        names = [name for name in CAPTIONS if SPLITS[name] == split]
        files[path_template.format(split=split)] = encode_split(names)
    return files


def _get_stem(name):
    return name.rpartition(".")[0]


def _encode_split_list(names):
    return "".join(f"{_get_stem(name)}\n" for name in names)


def _encode_vizwiz(names):
    return encode_coco(names, is_rejected=False)


def _encode_tsv(names):
    rows = [(name, caption) for name, caption in ROWS if name in names]
    return encode_csv([("path", "text"), *rows], "\t")


def _encode_metadata(names):
    return encode_json_lines({"file_name": name, "text": CAPTIONS[name]} for name in names)


def _encode_embedded_parquet(names):
    records = [{"image": {"bytes": IMAGES[name], "path": name}, "text": CAPTIONS[name]} for name in names]
    return encode_parquet(records, row_group_size=1)


def _encode_webdataset(names):
    images = {name: IMAGES[name] for name in names}
    metadata = {f"{_get_stem(name)}.json": json.dumps({"caption": CAPTIONS[name]}) for name in names}
    return encode_tar(images | metadata)


def _format_rows(template):
    return "".join(template.format(name=name, caption=caption) for name, caption in ROWS)


_FLAT_IMAGES = {f"images/{name}": data for name, data in IMAGES.items()}
_SPLIT_IMAGES = {f"{SPLITS[name]}/{name}": data for name, data in IMAGES.items()}
_LISTED_IMAGES = _FLAT_IMAGES | _build_split_files("{split}.txt", _encode_split_list)
_RECORDS = [{"file_name": name, "captions": captions, "split": SPLITS[name]} for name, captions in CAPTIONS.items()]
_KARPATHY_IMAGES = [
    {
        "filename": name,
        "split": SPLITS[name].replace("train", "restval"),
        "sentences": [{"raw": caption} for caption in captions],
    }
    for name, captions in CAPTIONS.items()
]
_KAGGLE_30K_CSV = "image_name| comment_number| comment\n" + _format_rows("{name}| 0| {caption}\n")
_LIST_CELL_CSV = encode_csv([_RECORDS[0], *(map(str, record.values()) for record in _RECORDS)])
_WIDE_CSV = encode_csv([("Photo", "Caption 1", "Caption 2"), *((name, *CAPTIONS[name]) for name in CAPTIONS)])
_SIDECAR_FILES = {f"{SPLITS[name]}/{_get_stem(name)}.txt": "\n".join(CAPTIONS[name]) for name in CAPTIONS}

# Maps the name of each sample to its expected layout and its files. The last file of a sample is a caption file.
LAYOUTS = {
    "coco": ("coco", _SPLIT_IMAGES | _build_split_files("annotations/captions_{split}2017.json", encode_coco)),
    "vizwiz": ("coco", _SPLIT_IMAGES | _build_split_files("annotations/{split}.json", _encode_vizwiz)),
    "karpathy": ("karpathy", _FLAT_IMAGES | {"dataset_mine.json": json.dumps({"images": _KARPATHY_IMAGES}, indent=1)}),
    "flickr30k": ("flickr", _LISTED_IMAGES | {"results.token": _format_rows("{name}#0\t{caption}\n")}),
    "flickr8k-cn": ("flickr", _LISTED_IMAGES | {"zh.txt": _format_rows("{name}#zhc#0 {caption}\n")}),
    "kaggle-8k": ("csv", _LISTED_IMAGES | {"captions.txt": encode_csv([("image", "caption"), *ROWS])}),
    "kaggle-30k": ("csv", _LISTED_IMAGES | {"results.csv": _KAGGLE_30K_CSV}),
    "csv-lists": ("csv", _FLAT_IMAGES | {"data.csv": _LIST_CELL_CSV}),
    "csv-wide": ("csv", _LISTED_IMAGES | {"x.csv": _WIDE_CSV}),
    "tsv-by-split": ("csv", _SPLIT_IMAGES | _build_split_files("{split}.tsv", _encode_tsv)),
    "jsonl": ("jsonl", _FLAT_IMAGES | {"data.jsonl": encode_json_lines(_RECORDS)}),
    "json-list": ("jsonl", _FLAT_IMAGES | {"data.json": json.dumps(_RECORDS, indent=1)}),
    "parquet": ("parquet", _FLAT_IMAGES | {"data.parquet": encode_parquet(_RECORDS)}),
    "imagefolder": ("jsonl", _SPLIT_IMAGES | _build_split_files("{split}/metadata.jsonl", _encode_metadata)),
    "embedded": ("parquet", _build_split_files("data/{split}-00000-of-00001.parquet", _encode_embedded_parquet)),
    "webdataset": ("webdataset", _build_split_files("{split}/00000.tar", _encode_webdataset)),
    "sidecars": ("sidecars", _SPLIT_IMAGES | _SIDECAR_FILES),
}
