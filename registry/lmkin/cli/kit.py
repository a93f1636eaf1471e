"""Commands for plugin authors: new-plugin and check."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from lmkin.cli.console import HubOption, ModelArgument, ModelDirOption, RevisionOption, TrustOption, stderr
from lmkin.errors import LmkinError, PluginError


def new_plugin(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The family, and the folder to write.")],
) -> None:
    """Write an installable plugin package, with tests, to start a new family from."""
    from lmkin.kit.scaffold import write_plugin

    folder = write_plugin(Path(name))
    print(f'Wrote {folder}. Next:\n  pip install -e "./{folder}[test]"\n  pytest {folder}'.replace(".//", "/"))


def check(
    model: ModelArgument,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A safetensors file with input_ids, and the logits of the model's own code."),
    ] = None,
    hub: HubOption = None,
    revision: RevisionOption = None,
    model_dir: ModelDirOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Check that a model and its plugin agree with themselves. Needs memory and disk for the model in float32."""
    from lmkin.host.resolve import resolve

    resolved = resolve(
        model, model_dir=model_dir, hub=hub, revision=revision, trust_remote_code=trust_remote_code, ownerless_ids=False
    )

    from lmkin.kit import checks
    from lmkin.kit.reference import read_reference

    if resolved.entry is None and not resolved.needs_remote_code():
        resolved.require_known_type()  # Or every check would fail with the same words.
    subject, failed, chosen = checks.Subject(resolved), [], dict(checks.CHECKS)
    if reference is not None:
        chosen["reference"] = partial(checks.reference, recorded=read_reference(reference))
    for name, run in chosen.items():
        try:
            run(subject)
            print(f"ok       {name}", flush=True)
        except checks.NotApplicable as reason:
            print(f"skipped  {name}: {reason}", flush=True)
        except Exception as error:  # Whatever a plugin raises is a finding.
            failed.append(name)
            kind = "" if isinstance(error, AssertionError | LmkinError) else f"{type(error).__name__}: "
            print(f"FAILED   {name}: {kind}{error}", flush=True)
    if failed:
        raise PluginError(f"{model} failed {len(failed)} of {len(chosen)} checks: {', '.join(failed)}.")
    if reference is None and resolved.entry and resolved.entry.implements("model_class"):
        stderr.print("These checks cannot see a wrong description. For that, give --reference the model's own logits.")
