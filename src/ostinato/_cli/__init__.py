"""The command line: a module for each command."""


def main() -> None:
    from ostinato._cli.application import run_application

    raise SystemExit(run_application())
