import pytest
from click.testing import CliRunner

from precast.cli.main import main


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("serve -m a", "'-m'. Give the model with no flag before it."),
        ("serve -hf a", "'-hf'. Give the model with no flag before it."),
        ("serve a -c 4096", "'-c'. Use --max-context."),
        ("serve a --ctx-size 4096", "'--ctx-size'. Use --max-context."),
        ("serve a --max-model-len=4096", "'--max-model-len'. Use --max-context."),
        ("serve a --served_model_name b", "'--served_model_name'. Use --alias."),
        ("serve a -ngl 99 -t 4", "'-ngl'. Use --gpu-layers, with --target cuda or metal."),
        ("serve a --jinja", "'--jinja'. Leave it out: that is always on."),
        ("run a -v -t 4", "'-t'. Use --threads."),
        ("serv", "'serv'. Did you mean 'serve'?"),
        ("ls", "'ls'. Did you mean 'list'?"),
        ("show a", "'show'. Did you mean 'inspect'?"),
        ("xyzzy", "No such command 'xyzzy'."),
    ],
)
def test_refusal_names_ours(typed, said):
    result = CliRunner().invoke(main, typed.split())
    assert result.exit_code == 2
    assert result.stderr.endswith(f"{said}\n")


@pytest.mark.parametrize("typed", ["compile a -c 1", "list -m", "run a --stop -c --thread 1"])
def test_no_flag_is_offered_that_the_command_lacks_or_that_was_not_meant(typed):
    error = CliRunner().invoke(main, typed.split()).stderr
    assert "No such option" in error
    assert "--max-context" not in error and "Give the model" not in error
