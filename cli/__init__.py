"""The `quickstep` command."""

import argparse
import io
import json
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..compilers.cache import upkeep
from ..compilers.cache.store import Store
from ..compilers.hub import trust
from ..compilers.hub.address import parse_address
from ..compilers.support.choices import BACKEND_NAMES
from ..compilers.support.environment import cache_folder, misspelt_variables
from ..compilers.support.errors import UserError
from ..compilers.support.reporter import counted, log
from .compare import compare
from .warm import warm

#: What a script reads, what a person reads, and whether all went well.
Result = tuple[Any, str, bool]


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or on the command line if they are None, and return the exit code.

    That is 0, or 1 after a UserError, Ctrl+C or a bad outcome. Wrong arguments and --help raise SystemExit.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a folder's name may not fit the locale
    words = list(sys.argv[1:] if arguments is None else arguments)
    has_comfyui_flags = "--" in words and words[0] in ("warm", "publish", "compare")
    cut = words.index("--") if has_comfyui_flags else len(words)
    options = _parser().parse_args(words[:cut])
    options.flags = words[cut + 1 :]
    for message in misspelt_variables():
        log.warning(message)
    try:
        document, text, is_well = options.run(options)
    except UserError as error:
        if options.json:
            print(json.dumps({"error": str(error)}))
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Cancelled.", file=sys.stderr)
        return 1
    print(json.dumps(document, indent=2) if options.json else text)
    return 0 if is_well else 1


def _parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. The parsed `run` is the chosen command's function."""
    parser = argparse.ArgumentParser(prog="quickstep", description="The same picture, sooner.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[Any], Result]) -> argparse.ArgumentParser:
        """Add a command, which takes its name and its help from the function, and return its parser."""
        child = commands.add_parser(run.__name__.lstrip("_"), help=run.__doc__, description=run.__doc__)
        child.add_argument("--json", action="store_true", help="print JSON, for a script")
        child.set_defaults(run=run)
        return child

    command(_doctor).add_argument("--quick", action="store_true", help="look for the tools, but build no test")
    cache = command(_cache)
    cache.add_argument("action", nargs="?", default="list", type=str.lower, choices=["list", "prune", "clear"])
    cache.add_argument("--gb", type=_gigabytes, help="the size to prune to; the default is the cache's limit")
    trusting = command(_trust)
    trusting.add_argument("place", nargs="?", help="owner/name, owner/*, a link or a folder; none lists them")
    trusting.add_argument("--remove", action="store_true", help="withdraw the trust")
    publishing = command(_publish)
    publishing.add_argument("repo_id", help="owner/name, a link or a folder")
    workflow = "a file from Export (API), which is run once to find its blocks; flags after -- go to ComfyUI"
    publishing.add_argument("--workflow", action="append", default=[], metavar="FILE", help=workflow)
    publishing.add_argument("--block", action="append", default=[], metavar="NAME", help="a block's class, or an id")
    publishing.add_argument("--all", action="store_true", help="every AOTI package in the cache")
    publishing.add_argument("--dry-run", action="store_true", help="list the chosen packages, and send nothing")
    publishing.add_argument("--public", action="store_true", help="make a new repository public")
    publishing.add_argument("--variant", default="", help="publish under this variant's name")
    warming = command(_warm)
    comparing = command(_compare)
    for child in (publishing, warming, comparing):
        child.add_argument("--comfyui", default="", help="ComfyUI's folder, unless Quickstep is in its custom_nodes")
    for child in (warming, comparing):
        child.add_argument("workflow", help="a file from ComfyUI's Export (API); flags after -- go to ComfyUI")
        required = "build with this backend, and fail if a block can't have it"
        child.add_argument(
            "--backend", type=lambda name: name.strip().lower(), choices=BACKEND_NAMES[1:], help=required
        )
        child.add_argument("--check", action="store_true", help="only read the file, and print what would be queued")
    comparing.add_argument("--faster", action="store_true", help="also try settings that change the picture")
    comparing.add_argument("--torch-compile", action="store_true", help="also try ComfyUI's TorchCompileModel")
    comparing.add_argument("--output", default="", metavar="FILE", help="the page to write; WORKFLOW-compare.html here")
    return parser


def _gigabytes(text: str) -> int:
    """Return the bytes in a number of gigabytes. Raise ValueError unless it is finite and not negative."""
    size = float(text)
    if not math.isfinite(size) or size < 0:
        raise ValueError(text)
    return int(size * 1e9)


def _require_torch() -> None:
    """Import torch, and raise UserError if it is too old.

    The other commands start at once, because they don't import it.
    """
    from ..compilers.support.machine import unsupported

    if reason := unsupported():
        raise UserError(f"Quickstep can't run here: {reason}.")


def _doctor(options: Any) -> Result:
    """Say what works on this machine, and how to fix what doesn't."""
    _require_torch()
    from ..compilers.runtime.diagnosis import diagnose

    report = diagnose(probing=not options.quick)
    lines = [f"{name}: {value}" for name, value in report["machine"].items()]
    lines += [f"{name}: {fault or 'works'}" for name, fault in (report["backends"] | report["features"]).items()]
    lines += [
        f"The backend auto will use {report['best']}.",
        report["next_step"] or "There is nothing more to install.",
    ]
    return report, "\n".join(lines), report["features"]["cache"] is None


def _cache(options: Any) -> Result:
    """List, prune or clear the compiled blocks."""
    store = Store(cache_folder())
    if options.action == "prune":
        upkeep.prune(store, options.gb)
    elif options.action == "clear":
        upkeep.clear(store)
    report = upkeep.survey(store)
    rows = report["packages"]
    lines = [f"{r['bytes'] / 1e6:7.1f} MB  {r['backend']:<12}torch {r['torch']:<14}{r['block']}" for r in rows]
    total = f"{report['bytes'] / 1e6:.1f} MB of at most {report['limit'] / 1e9:g} GB, in {report['folder']}"
    if report["header_bytes"]:
        lines.append(f"{report['header_bytes'] / 1e6:7.1f} MB  precompiled headers, in the temporary folder")
    return report, "\n".join([*lines, total]), True


def _trust(options: Any) -> Result:
    """Allow a repository or folder to supply native code on this machine."""
    if options.place is None and options.remove:
        raise UserError("Name the repository or folder to remove.")
    if options.place is not None:
        address = parse_address(options.place, may_be_owner=True)
        if options.remove:
            trust.revoke(address)
        else:
            trust.grant(address)
            if doubt := trust.warning_about(address):
                log.warning(doubt)
    names = [address.name for address in trust.trusted(log.warning)]
    text = "\n  ".join(["Trusted on this machine:", *names]) if names else "Nothing is trusted."
    return {"trusted": names}, text, True


def _publish(options: Any) -> Result:
    """Upload the AOTI packages of some workflows or blocks to the Hugging Face Hub, or copy them to a folder."""
    _require_torch()
    from ..compilers.hub.publish import publish
    from .publishing import choose, describe, listing

    address = parse_address(options.repo_id)
    store = Store(cache_folder())
    chosen = choose(store, options.block, options.workflow, options.all, options.comfyui, options.flags)
    print(f"Chosen:\n{listing(chosen)}", file=sys.stderr if options.json else sys.stdout, flush=True)
    count = 0 if options.dry_run else publish(address, store, chosen, options.variant, private=not options.public)
    if options.dry_run:
        outcome = f"Nothing was sent. Without --dry-run, {address.name} would get those that it lacks."
    elif count:
        outcome = f"Published {counted(count, 'package')} to {address.name}."
    else:
        outcome = f"{address.name} already has them all."
    report = {"repository": address.name, "published": count, "packages": list(map(describe, chosen))}
    return report, outcome, True


def _warm(options: Any) -> Result:
    """Run a saved workflow once, so that its blocks are built."""
    report = warm(options.workflow, options.comfyui, options.flags, options.check, options.backend)
    if options.check:
        return report, json.dumps(report, indent=2, sort_keys=True), True
    builds = counted(report["builds"], "build")
    calls = counted(report["compiled_calls"], "block call")
    lines = [f"{builds}. {calls} ran compiled, {report['eager_calls']} eagerly."]
    lines += dict.fromkeys(f"Not compiled, because {fallback['reason']}." for fallback in report["fallbacks"])
    return report, "\n".join(lines + report["notes"]), report["compiled_calls"] > 0


def _compare(options: Any) -> Result:
    """Time a saved workflow with and without Quickstep, and write a page that shows both results."""
    result = compare(options)
    if options.check:
        return result, json.dumps(result, indent=2, sort_keys=True), True
    failures = [f"{each['name']}: {each['error']}" for each in result["contenders"] if each["error"]]
    with_quickstep = result["contenders"][1]  # the first is plain ComfyUI
    remarks = [*with_quickstep["lines"], *result["notes"], *failures, f"The page is {result['page']}."]
    return result, "\n\n".join([result["headline"], result["markdown"], "\n".join(remarks)]), True
