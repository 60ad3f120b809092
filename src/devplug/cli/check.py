import contextlib
import signal
import sys
from pathlib import Path

import click

from devplug.cli import options
from devplug.model.errors import BadInput


@click.command("check", context_settings={"allow_interspersed_args": False})
@click.option(
    "--timeout",
    type=float,
    default=15.0,
    show_default=True,
    metavar="SECONDS",
    help="How long the plugin has for each call, to register, and to exit.",
)
@click.option(
    "--settle",
    type=float,
    default=1.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for one more resource to register.",
)
@click.option(
    "--junit",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Also write JUnit XML.",
)
@options.output
@click.argument("words", nargs=-1, metavar="-- COMMAND...")
def command(
    timeout: float, settle: float, junit: Path | None, output: str, words: tuple[str, ...]
) -> None:
    """Test any device plugin against an embedded kubelet. Exits 1 if a check fails.

    {kubelet_dir} and {plugin_dir} in COMMAND become scratch directories, which it also finds in
    $DEVPLUG_KUBELET_DIR and $PLUGIN_DIRECTORY. Allocate is really called.
    """
    from devplug.testing.conformance import formats, suite

    if not words:
        raise BadInput("give the plugin's command: devplug check -- ./plugin --dir {plugin_dir}")
    if junit:
        _write(junit, b"")  # fail before the run, and leave no report of an earlier one
    # The plugin is in a session of its own, so only unwinding ends it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    results = []
    with contextlib.closing(suite.run(words, timeout, settle)) as running:
        for result in running:
            results.append(result)
            if output == "text":
                click.echo("\n".join(formats.lines(result)))
    click.echo(formats.as_json(results) if output == "json" else formats.summary(results))
    if junit:
        _write(junit, formats.as_junit(results))
    sys.exit(1 if any(result.status == "fail" for result in results) else 0)


def _write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BadInput(f"--junit: cannot write {path}: {error.strerror}") from None
