"""A folder in an object store: S3 or Google Cloud Storage, through pyarrow."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

from rollyard.errors import InputError
from rollyard.experiment.secrets import scrub

_GCS_RETRY_SECONDS = 5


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
        with self.explained("open"):
            if scheme == "s3":
                self._files = _s3(names_in(address)[0], self._secrets, dict(parse_qsl(options)))
            else:
                uri = quote(address, safe="/:@?&=%")
                if "retry_limit_seconds=" not in options:  # its default is 15 minutes
                    uri += f"{'&' if options else '?'}retry_limit_seconds={_GCS_RETRY_SECONDS}"
                self._files, _ = fs.FileSystem.from_uri(uri)

    def require(self) -> None:
        """That the bucket answers. The folder need not be there yet."""
        with self.explained("open"):
            self._files.get_file_info(self._selector(self._root, allow_not_found=True))

    def names(self, folder: str = "", is_deep: bool = True) -> list[str]:
        """Of all the files beneath `folder`, or else of whatever lies directly in it."""
        base = f"{self._root}/{folder}".rstrip("/")
        found = self._files.get_file_info(self._selector(base, True, is_deep))
        names = (each.path[len(self._root) + 1 :] for each in found if each.is_file or not is_deep)
        return sorted(name for name in names if not {"", ".."} & set(name.split("/")))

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

    def download(self, names: list[str], folder: Path) -> None:
        for name in names:
            if (content := self.read(name)) is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)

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


def _s3(bucket: str, keys: list[str], options: dict[str, str]) -> Any:
    """Not by pyarrow's `from_uri`, which waits for minutes on a server that hangs."""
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
    return fs.S3FileSystem(
        **dict(zip(("access_key", "secret_key"), keys, strict=False)),
        region=region or fs.resolve_s3_region(bucket),
        endpoint_override=endpoint,
        scheme=scheme,
        connect_timeout=5,
        request_timeout=10,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=2),
    )
