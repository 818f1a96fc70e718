"""Follows a page of the manual as a reader would: saves its files, and types its commands."""

import os
import re
import runpy
import shlex
import sqlite3
import subprocess
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

from airflow_redcap_etl.cli import main
from airflow_redcap_etl.demo.__main__ import open_server

# These install something or need a server of the reader's. Other tests cover ours among them.
NOT_TYPED = ("scripts/", "source ", "crontab ", "umask ")
SHELL_ONLY = ("cd", "export", "mkdir", "rm")


def blocks(page):
    """Return the language and text of each fenced block."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for _, language, text in found]


def commands(language, text):
    """Return each command, with the lines that the page shows it printing."""
    if language not in ("sh", "console"):
        return []
    text = re.sub(r"^mysql .*?^SQL\n", "", text, flags=re.DOTALL | re.MULTILINE)
    text = text.replace("\\\n", "")
    if language == "sh":
        return [(line, []) for line in text.splitlines()]
    typed = [part.splitlines() for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
    return [(lines[0], lines[1:]) for lines in typed]


class Reader(ExitStack):
    """``stand_ins`` maps what the page names, such as a host, to what the test has in its place."""

    def __init__(self, monkeypatch, capsys, stand_ins):
        super().__init__()
        self.monkeypatch, self.capsys, self.stand_ins = monkeypatch, capsys, stand_ins
        self.first_terminal, self.port = self.enter_context(ExitStack()), "0"
        self.dags, self.runs_airflow = set(), False

    def follow(self, page):
        for language, text in blocks(page):
            for line, shown in commands(language, text):
                if not line.startswith(NOT_TYPED):
                    self._expect(shown, self.type(self._ours(line)), line)
            if named := re.match(r"# (add to )?([\w/-]+\.(?:yaml|py))\b", text):
                self._save(Path(named[2]), text, "a" if named[1] else "w")
            elif language == "python":
                self._save(Path("dags", "example.py"), text, "w")

    def type(self, line):
        """Run one command, in this interpreter if it is ours, and return what it prints."""
        words = shlex.split(line, comments=True)
        self.capsys.readouterr()
        if words[0] in SHELL_ONLY:
            self._in_shell(line)
        elif words[0] == "sqlite3":
            self._in_sqlite(*words[1:])
        elif words[0] == "airflow":
            self._in_airflow(words)
        elif words[:3] == ["python", "-m", "airflow_redcap_etl.demo"]:
            self._serve(*words[3:])
        else:
            return self._in_command(words, status=2 if line.endswith("# fails") else 0)
        return self.capsys.readouterr().out

    def _ours(self, text):
        for written, ours in self.stand_ins.items():
            text = text.replace(written, ours)
        return text

    def _save(self, file, text, mode):
        file.parent.mkdir(exist_ok=True)
        with file.open(mode) as opened:
            opened.write(self._ours(text))
        if file.suffix == ".py":
            self._read_dags(file)

    def _read_dags(self, file):
        names = runpy.run_path(str(file.resolve()))
        self.dags |= {name.removeprefix("dag:") for name in names if name.startswith("dag:")}

    def _in_command(self, words, status):
        start = words.index("redcap-etl")
        arguments, target = words[start + 1 :], None
        if ">" in arguments:
            *arguments, _, target = arguments
        with self.monkeypatch.context() as patch:
            for assignment in words[:start]:
                patch.setenv(*assignment.split("=", 1))
            assert main(arguments) == status, (words, self.capsys.readouterr())
        output = self.capsys.readouterr()
        if target:
            Path(target).write_text(output.out)
        return output.out + output.err

    def _in_shell(self, line):
        """Run it in a shell, and take over the folder and the variables that it leaves."""
        left = subprocess.check_output(["bash", "-ec", f"{line}\nenv -0"], text=True)
        for name, value in (each.split("=", 1) for each in left.split("\0") if each):
            if value != os.environ.get(name) and name not in ("_", "SHLVL"):
                self.monkeypatch.setenv(name, value)
        self.monkeypatch.chdir(os.environ["PWD"])

    def _in_sqlite(self, file, sql, script=None):
        with closing(sqlite3.connect(file)) as database:
            if sql == "<":
                database.executescript(Path(script).read_text())
            else:
                for row in database.execute(sql):
                    print(*row, sep="|")

    def _in_airflow(self, words):
        """A new Airflow is slow to set up, so outside the tutorial the DAG is read and run."""
        if self.runs_airflow:
            subprocess.run(words, check=True, timeout=600)
        elif words[1:3] == ["dags", "test"]:
            self._read_dags(Path(os.environ["AIRFLOW__CORE__DAGS_FOLDER"], "etl.py"))
            assert words[3] in self.dags
            assert main(["run", words[3]]) == 0

    def _serve(self, written_port, *options):
        self.first_terminal.close()
        server = self.first_terminal.enter_context(open_server([self.port, *options]))
        self.port = str(server.server_port)
        self.stand_ins[f"http://127.0.0.1:{written_port}/api/"] = server.url

    @staticmethod
    def _expect(shown, output, line):
        """The lines must be printed in this order. Spacing is free, and ... stands for any text."""
        printed = iter(" ".join(each.split()) for each in output.splitlines())
        for wanted in (" ".join(each.split()) for each in shown if each != "..."):
            pattern = ".*".join(map(re.escape, wanted.split("...")))
            assert any(re.fullmatch(pattern, each) for each in printed), (line, wanted, output)
