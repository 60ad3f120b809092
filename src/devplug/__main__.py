"""The `devplug` program."""

import sys

from devplug.model.errors import BadInput, Refusal


def main() -> None:
    if sys.argv[1:3] == ["compat", "generic"]:
        from devplug.drop_in import generic

        # Not before that, which must be the first to import asyncio.
        from devplug.daemon import logs, process  # isort: skip

        if (flags := generic.plain_flags(sys.argv[3:])) is not None:
            try:
                process.run(*generic.configured(**flags))
            except (BadInput, Refusal) as error:
                logs.exit_for(error)
            return
    from devplug import cli

    cli.main()


if __name__ == "__main__":
    main()
