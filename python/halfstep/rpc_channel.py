"""The gRPC channel. Message types come from the coordinator by reflection, so they never lag."""

import ipaddress
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import proto_reflection_descriptor_database as reflection

from .errors import Error, Invalid, NotAllowed, Unreachable

PathLike = str | os.PathLike[str]

ANSWER_SECONDS = 10
OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.keepalive_time_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
}
ERRORS = {
    "INVALID_ARGUMENT": Invalid,
    "NOT_FOUND": Invalid,
    "ALREADY_EXISTS": Invalid,
    "UNAUTHENTICATED": NotAllowed,
    "PERMISSION_DENIED": NotAllowed,
}


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _read(path: PathLike, what: str) -> str:
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        # Without the name, which may be a secret that was given in its place.
        raise Invalid(f"cannot read {what}: {error.strerror}") from None
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    return content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def default_address() -> str:
    return os.environ.get("HALFSTEP_COORDINATOR") or "127.0.0.1:7420"


class RpcChannel:
    """Calls one coordinator: adds the token, waits out rate limits and explains errors."""

    def __init__(
        self,
        address: str,
        token: str | None = None,
        token_file: PathLike | None = None,
        ca_file: PathLike | None = None,
        options: Mapping[str, int] | None = None,
    ) -> None:
        if not address.rpartition(":")[2].isdigit() or "/" in address:
            raise Invalid(f"{address!r} is not an address; write HOST:PORT")
        self.address, self._token, self._token_file = address, token, token_file
        # A token never leaves the machine in the clear.
        self._uses_tls = bool(ca_file) or (bool(self._metadata()) and not _is_loopback(address))
        self._ca_file, self._options = ca_file, list({**OPTIONS, **(options or {})}.items())
        self._channel = self._open()
        self._pool: Any = None

    def arguments(self) -> dict[str, Any]:
        """Returns, as JSON's types, the arguments with which another process reaches the same."""
        files = {"token_file": self._token_file, "ca_file": self._ca_file}
        paths = {name: os.fspath(path) for name, path in files.items() if path}
        return {"address": self.address, "token": self._token, **paths}

    def _open(self) -> grpc.Channel:
        if not self._uses_tls:
            return grpc.insecure_channel(self.address, self._options)
        roots = _read(self._ca_file, "ca_file").encode() if self._ca_file else None
        if roots is not None and b"-----BEGIN CERTIFICATE-----" not in roots:
            raise Invalid("ca_file holds no certificate in PEM form")
        return grpc.secure_channel(self.address, grpc.ssl_channel_credentials(roots), self._options)

    def reopen(self) -> None:
        """Starts afresh, with no delay left from earlier failures and the CA file as it is now."""
        closing, self._channel = self._channel, self._open()
        closing.close()

    def close(self) -> None:
        self._channel.close()

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        if not self._token and not self._token_file:
            return ()
        lines = (self._token or _read(self._token_file or "", "token_file")).splitlines()
        token = next((line.strip() for line in lines if line.strip()[:1] not in ("", "#")), "")
        if not token or not all("!" <= letter <= "~" for letter in token):
            raise Invalid("a token is a line of ASCII characters with no space")
        return (("authorization", f"Bearer {token}"),)

    def _explain(self, failure: Any) -> Error:
        code, details = failure.code().name, failure.details()
        if code == "UNIMPLEMENTED":
            return Error("the coordinator is from a release without this call; upgrade it", code)
        if code not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
            return ERRORS.get(code, Error)(details, code)
        advice = "that ca_file is its CA" if self._uses_tls else "give ca_file if it uses TLS"
        return Unreachable(
            f"cannot reach a coordinator at {self.address} ({details}); check that, and {advice}",
            code,
        )

    def _describe(self, path: str) -> tuple[Any, Any]:
        service, name = path.split("/")
        try:
            if self._pool is None:
                # Reflection has no deadline, so this is what finds out that no one is there.
                health: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
                health(b"", timeout=ANSWER_SECONDS)
                database = reflection.ProtoReflectionDescriptorDatabase(self._channel)
                self._pool = descriptor_pool.DescriptorPool(database)
            method = self._pool.FindServiceByName(f"halfstep.v1.{service}").methods_by_name[name]
        except grpc.RpcError as failure:
            self._pool = None
            raise self._explain(failure) from None
        except KeyError:
            raise Error(f"the coordinator is from a release without {name}; upgrade it") from None
        make = message_factory.GetMessageClass
        return make(method.input_type), make(method.output_type)

    def answer_type(self, method: str) -> Any:
        """Returns the descriptor of the response of `method`, which is "Service/Method"."""
        return self._describe(method)[1].DESCRIPTOR

    def _answers(self, start: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        while True:
            try:
                yield from start()
                return
            except grpc.RpcError as failure:
                trailers: Any = failure.trailing_metadata() or ()
                pause = dict(trailers).get("retry-after-ms")
                if pause is None:
                    raise self._explain(failure) from None
                time.sleep(int(pause) / 1000)

    def _stub(self, kind: Any, path: str) -> tuple[Any, Any]:
        request, response = self._describe(path)
        return kind(f"/halfstep.v1.{path}", request.SerializeToString, response.FromString), request

    def call(self, method: str, /, timeout: float | None = ANSWER_SECONDS, **fields: Any) -> Any:
        """Sends a request with `fields` to the unary `method`, and returns the response."""
        stub, request = self._stub(self._channel.unary_unary, method)
        (answer,) = self._answers(
            lambda: iter([stub(request(**fields), timeout=timeout, metadata=self._metadata())])
        )
        return answer

    def read(self, method: str, /, timeout: float | None = None, **fields: Any) -> Iterator[Any]:
        """Sends a request with `fields` to `method`, and yields the streamed responses."""
        stub, request = self._stub(self._channel.unary_stream, method)

        def start() -> Iterator[Any]:
            stream = stub(request(**fields), timeout=timeout, metadata=self._metadata())
            try:
                yield from stream
            finally:
                stream.cancel()

        return self._answers(start)

    def write(self, method: str, messages: Callable[[], Iterator[dict[str, Any]]]) -> None:
        """Streams requests to `method`. A retry calls `messages` again for their fields."""
        stub, request = self._stub(self._channel.stream_unary, method)

        def start() -> Iterator[Any]:
            yield stub((request(**fields) for fields in messages()), metadata=self._metadata())

        (_,) = self._answers(start)

    def converse(self, method: str, messages: Iterator[dict[str, Any]]) -> Any:
        """Opens a stream both ways, whose requests have the fields that `messages` yields.

        Returns gRPC's call, which yields the responses and can be cancelled.
        """
        stub, request = self._stub(self._channel.stream_stream, method)
        return stub((request(**fields) for fields in messages), metadata=self._metadata())


class RetryDeadline:
    """Bounds the retries of a call to `seconds` after a coordinator stops answering."""

    def __init__(self, seconds: float = 120) -> None:
        self._seconds = seconds
        self._deadline = 0.0  # No one has answered yet, so there is no one to wait for.

    def renew(self) -> None:
        """Records that the coordinator has answered."""
        self._deadline = float("inf")

    def wait(self, error: Error) -> None:
        """Pauses before the next retry, or raises `error` if the deadline has passed."""
        self._deadline = min(self._deadline, time.monotonic() + self._seconds)
        if time.monotonic() > self._deadline:
            raise error
        time.sleep(0.2)
