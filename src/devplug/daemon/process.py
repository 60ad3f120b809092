"""One daemon, from start to SIGTERM."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import NamedTuple

from devplug.config.document import Document
from devplug.daemon import defaults, http
from devplug.daemon.exclusion import Exclusion
from devplug.daemon.pages import Pages
from devplug.daemon.reload import ConfigFile
from devplug.daemon.settings import Settings
from devplug.engine.core import Engine
from devplug.engine.metrics import family
from devplug.engine.services import Services
from devplug.linux.sockets import sweep
from devplug.model.errors import Refusal
from devplug.plugin import Plugin
from devplug.targets import Target

log = logging.getLogger("devplug")


class Reload(NamedTuple):
    file: ConfigFile
    build: Callable[[Document], Sequence[Plugin]]

    def metrics(self, _: Engine) -> Iterable[str]:
        about = "0 while the config file has an error."
        return family("devplug_config_valid", about, (), {(): int(self.file.good)})


def run(settings: Settings, plugins: Sequence[Plugin], reload: Reload | None = None) -> None:
    async def main() -> None:
        stop, loop, failures = asyncio.Event(), asyncio.get_running_loop(), []

        def give_up(why: str) -> None:
            failures.append(why)
            stop.set()

        for number in settings.stop_signals:
            loop.add_signal_handler(number, stop.set)
        async with running(settings, plugins, reload) as engine:
            engine.services.give_up = give_up
            for number in settings.renew_signals:
                loop.add_signal_handler(number, engine.services.renew)
            await stop.wait()
            log.info("stopping; containers keep their devices")
        if failures:
            raise Refusal(failures[0])

    asyncio.run(main())


@contextlib.asynccontextmanager
async def running(
    settings: Settings, plugins: Sequence[Plugin], reload: Reload | None = None
) -> AsyncIterator[Engine]:
    services = Services(
        root=settings.root,
        state_dir=settings.state_dir,
        target=settings.target,
        keeps_every_allocation=settings.target != "kubelet",
        timing=settings.timing,
    )
    engine = Engine(services)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(Exclusion(engine, settings).close)
        stack.push_async_callback(engine.close)
        target = _target(engine, settings)
        stack.push_async_callback(target.close)
        pages = Pages(engine, target)
        pages.more_metrics += filter(None, (settings.more_metrics, reload and reload.metrics))
        if settings.listen:
            listener = http.tcp_socket(settings.listen)
            stack.callback((await http.serve(listener, pages.public)).close)
            log.info("probes and metrics are on port %d", listener.getsockname()[1])
        engine.load(plugins)
        await target.open(pages.status)
        if not settings.docker:  # which answers `status` on its own socket
            await _serve_status(settings, pages, stack)
        if reload:
            services.tasks.keep("reloading", lambda: reload.file.follow(reload.build, engine))
        yield engine


def _target(engine: Engine, settings: Settings) -> Target:
    """Imported here, so that a Docker host loads no gRPC."""
    if settings.docker:
        from devplug.targets.host.target import DockerTarget

        return DockerTarget(engine, settings.docker)
    if settings.dra:
        from devplug.targets.dra.target import DraTarget

        return DraTarget(engine, settings.dra, settings.kubelet.kubelet_dir)
    from devplug.targets.kubelet.target import KubeletTarget

    return KubeletTarget(engine, settings.kubelet)


async def _serve_status(settings: Settings, pages: Pages, stack: contextlib.AsyncExitStack) -> None:
    """The daemon is of use without it, so a failure is only logged."""
    failures = []
    for directory in defaults.status_dirs(settings.kubelet.plugin_dir, settings.state_dir):
        path = directory / f"status-{os.urandom(3).hex()}.sock"
        try:
            directory.mkdir(mode=0o700, exist_ok=True, parents=directory == settings.state_dir)
            for earlier in directory.glob("status-*.sock"):
                sweep(earlier)
            server = await http.serve(http.unix_socket(path), pages.private)
        except OSError as error:
            failures.append(f"{directory}: {error.strerror or error}")
            continue
        stack.callback(path.unlink, missing_ok=True)
        stack.callback(server.close)
        return
    log.warning("`devplug status` will not work (%s); set --state-dir", "; ".join(failures))
