"""Reader for Parquet files with image paths, or with embedded images as Hugging Face and img2dataset write them."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
from pyarrow import parquet

from captionry.data.example import UNKNOWN_SIZE, Example
from captionry.data.readers.caption_file import CaptionFile
from captionry.data.readers.fields import ColumnMapping, has_required_columns
from captionry.data.readers.parquet_names import EmbeddedImage, assign_image_name, has_image_bytes, load_embedded_images
from captionry.data.readers.values import InvalidFieldError
from captionry.images import archives
from captionry.storage.paths import suppress_invalid_input
from captionry.utils.errors import CaptionryError
from captionry.utils.formatting import get_first_line

SUFFIXES = (".parquet",)

_DOWNLOAD_ERROR_COLUMN = "error_message"  # img2dataset keeps a row for each image that it failed to download
_DOWNLOAD_ERROR_INDEX = -1


def matches_file(file: CaptionFile) -> bool:
    with suppress_invalid_input(), _open_parquet(file) as table:
        return has_required_columns(table.schema_arrow.names, file.settings)
    return False


def read_examples(file: CaptionFile) -> Iterator[Example]:
    with _open_parquet(file) as table:
        schema = table.schema_arrow
        row_number = 0
        try:
            columns = ColumnMapping(
                schema.names, file, None if file.settings.image_column else _find_image_index(schema)
            )
            image_column = schema.names[columns.image_index]
            has_image_type = _is_image_type(schema.types[columns.image_index])
            embedded_images = load_embedded_images(file, table, image_column) if has_image_type else iter([])
            stat = file.location.get_stat()
            assert stat
            for row_group in range(table.num_row_groups):
                has_bytes = has_image_type and has_image_bytes(table, row_group, image_column)
                for row_index, cells in enumerate(_read_rows(table, row_group, columns, skip_image=has_image_type)):
                    row_number += 1
                    embedded_image = next(embedded_images, EmbeddedImage())
                    if not has_bytes:
                        yield columns.build_example({columns.image_index: embedded_image.path} | cells)
                    elif not cells.get(_DOWNLOAD_ERROR_INDEX):
                        example = columns.build_example(cells, assign_image_name(file, embedded_image, row_number))
                        path = archives.build_parquet_path(file.location, row_group, row_index, image_column)
                        image = file.location.with_path(path)
                        yield example._replace(
                            path=image.path, fingerprint=image.compute_fingerprint(stat), size=UNKNOWN_SIZE
                        )
        except InvalidFieldError as error:
            raise file.create_error(f"row {row_number}" if row_number else "schema", error) from None


@contextlib.contextmanager
def _open_parquet(file: CaptionFile) -> Iterator[parquet.ParquetFile]:
    try:
        with file.location.open() as stream:
            yield parquet.ParquetFile(stream)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise CaptionryError(f"{file} is not a valid Parquet file ({get_first_line(error)}). Copy it again.") from error


def _is_image_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)


def _find_image_index(schema: pa.Schema) -> int | None:
    """Return the index of the column with an image type, or None unless there is exactly one."""
    indices = [index for index, data_type in enumerate(schema.types) if _is_image_type(data_type)]
    return indices[0] if len(indices) == 1 else None


def _read_rows(
    table: parquet.ParquetFile, row_group: int, columns: ColumnMapping, skip_image: bool
) -> Iterator[dict[int, object]]:
    """Yield the cells of each row by column index, with img2dataset's error at `_DOWNLOAD_ERROR_INDEX`."""
    names = {index: columns.names[index] for index in columns.used_indices}
    if skip_image:
        del names[columns.image_index]
    if _DOWNLOAD_ERROR_COLUMN in columns.names:
        names[_DOWNLOAD_ERROR_INDEX] = _DOWNLOAD_ERROR_COLUMN
    for batch in table.iter_batches(row_groups=[row_group], columns=list(names.values())):
        for values in zip(*(batch[name].to_pylist() for name in names.values()), strict=True):
            yield dict(zip(names, values, strict=True))
