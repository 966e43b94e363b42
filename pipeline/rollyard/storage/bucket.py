"""A folder in an object store: S3 or Google Cloud Storage, through pyarrow."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl, quote, unquote

from rollyard.config.secrets import scrub
from rollyard.core.errors import InputError

_GCS_RETRY_SECONDS = 5
_PART_BYTES = 2**23
_ANSWER_SECONDS = 10
_SLOWEST_COPY = 2**22  # bytes a second, within the store
_LARGEST_MOVE = 5 * 2**30  # on S3
_DRAFT_SUFFIX = ".rollyard-draft"


def address_under(address: str, *names: str) -> str:
    """An address may end in options, such as `?region=eu-west-1`."""
    base, mark, options = address.partition("?")
    return "/".join([base.rstrip("/"), *names]) + mark + options


def names_in(address: str) -> list[str]:
    """The bucket and the folders under it."""
    return scrub(address).partition("?")[0].partition("://")[2].strip("/").split("/")


class Bucket:
    """Names are relative to the folder. Every method may raise OSError."""

    def __init__(self, address: str) -> None:
        from pyarrow import fs

        self.address = scrub(address)
        scheme, _, rest = address.partition("://")
        if {"", ".", ".."} & set(names_in(address)):
            raise InputError(f"storage: write {self.address} as {scheme}://bucket/folder.")
        # Secret keys often hold a slash, and people paste them as they are.
        place = self.address.partition("://")[2]
        login = rest.removesuffix(place).removesuffix("@")
        self._secrets = [unquote(part) for part in login.split(":", 1) if part]
        self._root, _, options = place.partition("?")
        self._root, self._selector = self._root.rstrip("/"), fs.FileSelector
        self._s3: Callable[..., Any] | None = None
        with self.explained("open"):
            if scheme == "s3":
                self._s3 = _s3(names_in(address)[0], self._secrets, dict(parse_qsl(options)))
                self._files = self._s3(request_timeout=_ANSWER_SECONDS)
            else:
                uri = quote(address, safe="/:@?&=%")
                if "retry_limit_seconds=" not in options:  # its default is 15 minutes
                    uri += f"{'&' if options else '?'}retry_limit_seconds={_GCS_RETRY_SECONDS}"
                self._files, _ = fs.FileSystem.from_uri(uri)

    def require(self) -> None:
        """Raise unless the bucket answers. The folder need not be there yet."""
        with self.explained("open"):
            self._files.get_file_info(self._selector(self._root, allow_not_found=True))

    def names(self, folder: str = "", is_deep: bool = True) -> list[str]:
        """The names of all the files beneath `folder`, or else of whatever lies directly in it."""
        base = f"{self._root}/{folder}".rstrip("/")
        infos = self._files.get_file_info(self._selector(base, True, is_deep))
        names = (each.path[len(self._root) + 1 :] for each in infos if each.is_file or not is_deep)
        whole = (name for name in names if not name.endswith(_DRAFT_SUFFIX))
        return sorted(name for name in whole if not {"", ".."} & set(name.split("/")))

    def read(self, name: str) -> bytes | None:
        try:
            with self._files.open_input_stream(f"{self._root}/{name}", None) as stream:
                return bytes(stream.read())
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        with self._files.open_output_stream(f"{self._root}/{name}", None) as stream:
            stream.write(content)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.delete_file(f"{self._root}/{name}")

    def delete_all(self) -> None:
        self._files.delete_dir(self._root)

    def upload(self, name: str, source: IO[bytes], size: int, has_checksums: bool) -> None:
        """The next `size` bytes of `source`, a part at a time.

        Pyarrow completes an upload that is cut short. So unless a reader can tell that the file is
        not whole, it gets its name only afterwards.
        """
        target = draft = f"{self._root}/{name}"
        if _PART_BYTES < size <= _LARGEST_MOVE and not has_checksums:
            draft = target + _DRAFT_SUFFIX
        files, first = self._files, source.read(min(size, _PART_BYTES))
        if self._s3 is not None and size > _PART_BYTES:
            # The store may be silent while it joins the parts, and while it copies for a rename.
            files = self._s3(request_timeout=_ANSWER_SECONDS + size / _SLOWEST_COPY)
        with files.open_output_stream(draft, None) as stream:
            stream.write(first)
            for sent in range(_PART_BYTES, size, _PART_BYTES):
                stream.write(source.read(min(size - sent, _PART_BYTES)))
        if draft != target:
            files.move(draft, target)

    def download(self, names: list[str], folder: Path) -> None:
        """Each file appears only once it is whole. One that has been deleted is left out."""
        for name in names:
            try:
                source = self._files.open_input_stream(f"{self._root}/{name}", None)
            except FileNotFoundError:
                continue
            file = folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_name(f".{file.name}.draft")
            with source, draft.open("wb") as copy:
                shutil.copyfileobj(source, copy, _PART_BYTES)
            draft.replace(file)

    def reason(self, error: Exception) -> str:
        return scrub(str(error), self._secrets)

    @contextlib.contextmanager
    def explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, NotImplementedError) as error:
            raise InputError(
                f"storage: cannot {verb} {self.address}: {self.reason(error)}\nCheck that the "
                "bucket exists, and that this machine has credentials for it."
            ) from None


def _s3(bucket: str, keys: list[str], options: dict[str, str]) -> Callable[..., Any]:
    """Opens the file system, given its `request_timeout`.

    Pyarrow's `from_uri` is not used, since it waits for minutes on a server that hangs.
    """
    from pyarrow import fs

    def given(option: str, *variables: str) -> str | None:
        return options.pop(option, None) or next(filter(None, map(os.environ.get, variables)), None)

    endpoint = given("endpoint_override", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
    region, scheme = given("region", "AWS_REGION", "AWS_DEFAULT_REGION"), given("scheme")
    if options:
        raise ValueError(
            f"it takes region, endpoint_override and scheme, not {next(iter(options))}"
        )
    if endpoint:
        region = region or "us-east-1"
    return functools.partial(
        fs.S3FileSystem,
        **dict(zip(("access_key", "secret_key"), keys, strict=False)),
        region=region or fs.resolve_s3_region(bucket),
        endpoint_override=endpoint,
        scheme=scheme,
        background_writes=False,  # or a large file's parts would pile up in memory
        connect_timeout=5,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
    )
