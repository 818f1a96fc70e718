"""``pentaho-job``: a Kettle file, run by the user's own ``kitchen.sh`` or ``pan.sh``."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.files import open_private
from airflow_redcap_etl.formats.petl.config.application import flatten
from airflow_redcap_etl.formats.petl.config.variables import is_secret
from airflow_redcap_etl.formats.petl.job import PetlContext, PetlJob
from airflow_redcap_etl.formats.petl.leaves import Kettle

ALWAYS_LOADED = "org.pentaho.di.trans.steps.append.AppendMeta"
_URL_LOGIN = re.compile(r"://[^/@\s]*:[^@\s]*@|(?:password|pwd)=", re.IGNORECASE)


def launcher(leaf: Kettle, job: PetlJob) -> str:
    name = "pan.sh" if leaf.file.path.suffix.lower() == ".ktr" else "kitchen.sh"
    folder = job.settings.kettle_dir
    if found := shutil.which(name, path=folder.url_or_path() if folder else None):
        return os.path.abspath(found)  # noqa: PTH100 (it looks for its libraries beside any link)
    where = "in kettle_dir" if folder else "on the PATH"
    raise EtlError(f"There is no {name} {where}.", "Set kettle_dir to Kettle's own folder.")


def run_kettle(leaf: Kettle, context: PetlContext) -> None:
    job, file, configuration = context.job, leaf.file.require(), leaf.configuration
    written = dict(flatten(configuration.written))
    properties = {key: configuration.fill(key, text) for key, text in written.items()}
    pentaho_home = job.application.path.parent / properties.get("pih.pentahoHome", file.parent)
    if not pentaho_home.exists():
        raise configuration.error(
            "pih", f"There is no folder {pentaho_home}.", "Correct pentahoHome."
        )
    properties["PIH_PENTAHO_HOME"] = str(pentaho_home)
    command = [launcher(leaf, job), f"-file={file}", f"-level={leaf.level}"]
    for name in _declared_parameters(file):
        if name not in written:
            continue
        value = properties[name]
        if (
            is_secret(name)
            or configuration.parameters.has_secret(written[name])
            or job.application.has_secret(value)
            or _URL_LOGIN.search(value)
        ):
            # Anyone may read a command line. Kettle expands the variable where the value is used.
            alias = f"PETL_SECRET_{len(command)}"
            properties[alias], value = value, f"${{{alias}}}"
        command.append(f"-param:{name}={value}")
    if context.is_dry:
        context.log(f"Would run {' '.join(command)}")
        return
    # Kettle quotes the rows that it fails on, so its output stays out of our logs.
    job.state_folder.mkdir(0o700, parents=True, exist_ok=True)
    log = job.state_folder / f"kettle-{short_hash(job.id, leaf.id)}.log"
    if status := _execute(command, properties, (*leaf.plugins, ALWAYS_LOADED), log, context):
        cause = f"Kettle failed on {leaf.file.name}, with exit status {status}."
        raise EtlError(cause, f"Its output is in {log}.")
    context.log(f"Ran {leaf.file.name}. Kettle's output is in {log}.")


def _declared_parameters(file: Path) -> list[str]:
    from xml.etree import ElementTree  # imported late, as every run imports this module

    try:
        root = ElementTree.parse(file).getroot()
    except ElementTree.ParseError as error:
        problem = Problem("This is not valid XML.", "Save it from Spoon.", file, error.position[0])
        raise ConfigError(problem) from None
    paths = ("parameters/parameter/name", "info/parameters/parameter/name")
    return [name.text for path in paths for name in root.iterfind(path) if name.text]


def _execute(
    command: list[str],
    properties: Mapping[str, str],
    plugins: tuple[str, ...],
    log: Path,
    context: PetlContext,
) -> int:
    with tempfile.TemporaryDirectory(prefix="kettle-") as home, open_private(log, "wb") as output:
        (folder := Path(home, ".kettle")).mkdir(0o700)
        for name in ("kettle.properties", "pih-kettle.properties"):  # trees read one or the other
            with open_private(folder / name, "w") as file:
                file.writelines(
                    f"{_escaped(key, r'[:= #!]')}={_escaped(value, '^ ')}\n"
                    for key, value in properties.items()
                )
        # The launchers add to OPT, where PENTAHO_DI_JAVA_OPTIONS would replace their defaults.
        classes = ",".join(dict.fromkeys(plugins))
        options = f"{os.environ.get('OPT', '')} -DKETTLE_PLUGIN_CLASSES={classes}"
        with subprocess.Popen(
            command,
            env=os.environ | {"KETTLE_HOME": home, "OPT": options.strip()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as kettle:
            try:
                while kettle.poll() is None:
                    context.run.progress(0, 1)  # raises if the run is stopped or out of time
                    with suppress(subprocess.TimeoutExpired):
                        kettle.wait(1)
            except BaseException:
                with suppress(ProcessLookupError):
                    os.killpg(kettle.pid, signal.SIGKILL)  # Java is the script's child
                raise
        return kettle.returncode


def _escaped(text: str, special: str) -> str:
    """Escape text for a Java properties file, which is Latin-1 with UTF-16 escapes."""

    def escape(found: re.Match[str]) -> str:
        if found[0].isascii() and found[0].isprintable():
            return f"\\{found[0]}"
        return "\\u" + found[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")

    return re.sub(rf"[^ -~]|\\|{special}", escape, text)
