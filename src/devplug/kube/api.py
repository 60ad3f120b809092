"""Objects as plain JSON values, and failures as one error that names the cure."""

import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from devplug.model.errors import BadInput, Refusal, missing_extra

Object = dict[str, Any]

_WATCH_SECONDS = 300


@dataclass(frozen=True)
class Kind:
    group: str
    name: str
    namespaced: bool
    _: KW_ONLY
    version: str = "v1"
    plural: str = ""  # needed where it is not the name and an "s", as for DeviceClass

    def __post_init__(self) -> None:
        object.__setattr__(self, "plural", self.plural or f"{self.name.lower()}s")


POD, NODE, CONFIG_MAP = Kind("", "Pod", True), Kind("", "Node", False), Kind("", "ConfigMap", True)


class ApiError(Refusal):
    """`code` is the HTTP status, or 0 if there was no answer."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code

    @property
    def passing(self) -> bool:
        """The API server is away, or throttles."""
        return self.code in (0, 429) or self.code >= 500


def node_name() -> str:
    if not (name := os.environ.get("NODE_NAME")):
        raise BadInput("NODE_NAME is not set; in a pod, take it from the field spec.nodeName")
    return name


class Api:
    """Credentials come from the file that KUBECONFIG names, or else from the pod."""

    def __init__(self) -> None:
        try:
            from lightkube import AsyncClient, KubeConfig
        except ImportError:
            raise missing_extra("reaching the API server", "kubernetes") from None
        logging.getLogger("httpx2").setLevel(logging.WARNING)  # it logs every request
        path = os.environ.get("KUBECONFIG")
        try:
            config = KubeConfig.from_file(path) if path else KubeConfig.from_service_account()
            self._client: Any = AsyncClient(config, field_manager="devplug")
        except Exception as error:  # lightkube checks little, so a bad file raises anything
            raise BadInput(
                f"no credentials for the API server in {path or 'this pod'} ({error!r:.300}); "
                "give the pod a service account, or KUBECONFIG one kubeconfig file"
            ) from None

    async def close(self) -> None:
        await self._client.close()

    async def get(self, kind: Kind, name: str, namespace: str | None = None) -> Object:
        with _explained("get", kind):
            return dict(await self._client.get(_resource(kind), name, namespace=namespace))

    async def list(
        self, kind: Kind, fields: Mapping[str, str], namespace: str | None = None
    ) -> tuple[list[Object], str]:
        """The objects, and the version to watch from. The namespace "*" is all of them."""
        with _explained("list", kind):
            listing = self._client.list(_resource(kind), namespace=namespace, fields=fields)
            return [dict(one) async for one in listing], listing.resourceVersion

    async def watch(
        self, kind: Kind, fields: Mapping[str, str], namespace: str | None, version: str
    ) -> AsyncIterator[tuple[str, Object]]:
        events = self._client.watch(
            _resource(kind),
            namespace=namespace,
            fields=fields,
            resource_version=version,
            server_timeout=_WATCH_SECONDS,
        )
        with _explained("watch", kind):
            async with contextlib.aclosing(events):
                async for what, changed in events:
                    yield what, dict(changed)

    async def put(self, kind: Kind, body: Object) -> Object:
        """Replace the version that `body` names, or create the object if it names none."""
        exists = bool(body["metadata"].get("resourceVersion"))
        send = self._client.replace if exists else self._client.create
        with _explained("update" if exists else "create", kind):
            return dict(await send(_resource(kind)(body)))

    async def patch(
        self, kind: Kind, name: str, metadata: Object, namespace: str | None = None
    ) -> Object:
        """Merge into the metadata. A `uid` or `resourceVersion` there is a precondition."""
        with _explained("patch", kind):
            body = {"metadata": metadata}
            return dict(await self._client.patch(_resource(kind), name, body, namespace=namespace))

    async def delete(self, kind: Kind, name: str) -> None:
        try:
            with _explained("delete", kind):
                await self._client.delete(_resource(kind), name)
        except ApiError as error:
            if error.code != 404:
                raise


@functools.cache
def _resource(kind: Kind) -> Any:
    """Not lightkube's typed models, which cost memory and drop the fields that they lack."""
    from lightkube import generic_resource as generic

    base = generic.GenericNamespacedResource if kind.namespaced else generic.GenericGlobalResource
    info = generic.create_api_info(kind.group, kind.version, kind.name, kind.plural)
    return type(kind.name, (base,), {"_api_info": info})


@contextlib.contextmanager
def _explained(verb: str, kind: Kind) -> Iterator[None]:
    import lightkube

    what = f"{verb} {kind.plural}.{kind.group}".rstrip(".")
    try:
        yield
    except lightkube.ApiError as error:
        code, said = error.status.code or 0, f"{error.status.message!s:.500}"
        if code == 403:
            raise ApiError(f"no right to {what}; grant it in a role ({said})", code) from None
        raise ApiError(f"cannot {what}: the API server answers {code}, {said}", code) from None
    except Exception as error:  # of the network, TLS, a token file or a proxy's own pages
        why = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise ApiError(f"cannot {what}: no answer from the API server ({why:.300})") from None
