"""assets.extra/graphedit.json: what a converted model says about itself."""

import dataclasses
import json
from dataclasses import dataclass

from graphedit.core import files
from graphedit.core.errors import GraphEditError
from graphedit.core.options import KEYS, PACKED

GRAPH_FILE, CHECKPOINT = "saved_model.pb", "variables/variables"
RECORD_FILE = "assets.extra/graphedit.json"
_FORMATS = {KEYS: 1, PACKED: 2}  # By layout: the first release still reads what it could write.
_ADDED_IN_FORMAT_2 = {"layout": KEYS, "vocabularies": []}


@dataclass(frozen=True)
class ConversionRecord:
    """What a model was converted from, and where its rows went."""

    version: str
    key_prefix: str
    digest: str
    source: str  # The original's fingerprint.
    url: str
    store: str
    timeout_ms: int
    tables: list[str]
    store_as: str | None
    base_version: str | None
    base_digest: str | None
    layout: str = KEYS
    vocabularies: list[str] = dataclasses.field(default_factory=list)

    @property
    def stem(self) -> str:
        return self.key_prefix + self.version

    def to_bytes(self) -> bytes:
        unsaid = _ADDED_IN_FORMAT_2 if self.layout == KEYS else {}
        fields = {name: value for name, value in vars(self).items() if name not in unsaid}
        return json.dumps({"format": _FORMATS[self.layout], **fields}, indent=1).encode()


def read_record(folder: str) -> ConversionRecord | None:
    path = files.join(folder, RECORD_FILE)
    if not files.exists(path):
        return None
    try:
        fields = {**_ADDED_IN_FORMAT_2, **json.loads(files.read(path))}
        if fields["format"] > _FORMATS[PACKED]:
            raise GraphEditError(
                f"{path} has format {fields['format']}. Upgrade graphedit to read it"
            )
        return ConversionRecord(
            **{field.name: fields[field.name] for field in dataclasses.fields(ConversionRecord)}
        )
    except (ValueError, KeyError, TypeError) as error:
        raise GraphEditError(f"{path} is damaged. Copy the converted model again") from error


def require_record(folder: str) -> ConversionRecord:
    if record := read_record(folder):
        return record
    raise GraphEditError(
        f"{folder} is not a converted model: it has no {RECORD_FILE}. Pass <output_dir>/<version>"
    )
