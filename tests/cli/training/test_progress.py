"""What `autopar train` shows while its ranks work."""

from autopar.cli.config import JobConfig
from autopar.cli.training.progress import Display
from autopar.cli.training.run_folder import RunFolder


def test_a_compilation_is_shown_as_it_goes_and_other_messages_at_the_end(tmp_path, capsys):
    folder, report = RunFolder(tmp_path), "compiling for a GPU: 1 of 2 regions done after 35 s"
    folder.metrics.touch()
    folder.log.write_text("autopar: compiling for an earlier command: done in 9 s\n")
    display, shown = Display(JobConfig(), folder, 0), []
    for written in (f"a warning\nautopar: {report[:20]}", f"{report[20:]}\n", "an error\n"):
        with folder.log.open("a") as log:
            log.write(written)
        display.catch_up()
        shown.append(capsys.readouterr().out)
    assert shown == ["", f"{report}\n", ""]
    assert display.messages() == "a warning\nan error\n"
