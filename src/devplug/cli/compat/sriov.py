import dataclasses
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path

import click

from devplug import ConfigError
from devplug.config.document import Document
from devplug.daemon import defaults, logs, process
from devplug.daemon.reload import ConfigFile
from devplug.daemon.settings import Settings
from devplug.drivers.sriov import Sriov, compat
from devplug.drivers.sriov.loading import load
from devplug.model.errors import BadInput, suggest
from devplug.plugin import Plugin

log = logging.getLogger("devplug")

_SECTION_KEYS = {
    "resource-prefix": "resourcePrefix",
    "cdi-dir": "cdiDir",
    "device-info-dir": "deviceInfoDir",
}


@click.command("sriov", context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[FLAGS]")
@click.pass_context
def command(context: click.Context, /, arguments: Sequence[str]) -> None:
    """Replace the SR-IOV network device plugin, with its binary's or its entry point's flags.

    \b
    --config-file FILE        [default: /etc/pcidp/config.json]
    --resource-prefix DOMAIN  [default: intel.com]
    --use-cdi                 Deliver device nodes through CDI.
    --log-dir NAME            Also log to /var/log/NAME; glog's -log_dir takes a whole path.
    --why                     Show what would be offered and what is left out, then exit.

    --log-level and glog's other flags are accepted, and have no effect. --root, --kubelet-dir,
    --state-dir and --listen are as for `devplug serve`; --cdi-dir and --device-info-dir move the
    files that devplug writes.
    """
    flags = _flags(arguments)
    if flags.switches & {"help", "h"}:
        click.echo(context.get_help())
        return
    why = "why" in flags.switches
    logs.configure("text", "warn" if why else "info")
    if flags.log_dir:
        logs.copy_to(Path(flags.log_dir))
    settings, file = _settings(flags), ConfigFile(Path(flags.config_file), strict_json=True)

    def build(document: Document) -> list[Plugin]:
        # A running daemon has a last good config, which is better than one without a pool.
        return [_plugin(document, flags, drop=document is file.document)]

    if why:
        from devplug.cli.devices import show

        show(build(file.document), settings.root, settings.state_dir)
    else:
        process.run(settings, build(file.document), process.Reload(file, build))


def _flags(arguments: Sequence[str]) -> compat.Flags:
    try:
        return compat.parse(arguments)
    except compat.UnknownFlag as error:
        hint = suggest(str(error), (*compat.WITH_VALUE, *compat.SWITCHES))
        raise BadInput(f"unknown flag {str(error)!r}; {hint}") from None
    except ValueError as error:
        raise BadInput(str(error)) from None


def _settings(flags: compat.Flags) -> Settings:
    kubelet_dir = defaults.path("kubelet_dir", flags.values.get("kubelet-dir"))
    settings = Settings.of(
        root=flags.values.get("root"),
        kubelet_dir=kubelet_dir,
        state_dir=defaults.compat_state_dir(
            flags.values.get("state-dir"), kubelet_dir / "device-plugins"
        ),
        registration="watcher" if os.path.isdir(kubelet_dir / "plugins_registry") else "direct",
        listen=flags.values.get("listen"),
    )
    signals = (*settings.stop_signals, signal.SIGHUP, signal.SIGQUIT)
    return dataclasses.replace(settings, stop_signals=signals)


def _plugin(document: Document, flags: compat.Flags, *, drop: bool = True) -> Plugin:
    def warn(doubt: ConfigError) -> None:
        log.warning("%s", document.describe(doubt))

    with document.locating():
        if not isinstance(document.data, dict):
            raise ConfigError("expected an object with the key resourceList")
        section: dict[str, object] = {"useCdi": "use-cdi" in flags.switches}
        section |= {
            key: flags.values[flag] for flag, key in _SECTION_KEYS.items() if flags.values.get(flag)
        }
        for key, value in document.data.items():
            if key.lower() == "resourcelist":
                section["resourceList"] = value
            else:  # upstream ignores it, and a resourcePrefix here must not rename the pools
                warn(ConfigError("ignored: only resourceList counts at this level", path=[key]))
        return Sriov(load(section, warn, as_upstream=True, drop=drop))
