import logging
import ssl

import pytest
from aiosmtpd.smtp import AuthResult

from airflow_redcap_etl import run
from airflow_redcap_etl.cli import main
from airflow_redcap_etl.core.errors import ConfigError
from tests.support.certificates import make_certificates
from tests.support.configs import task, write_workflow
from tests.support.loads import load, refused, said
from tests.support.mail import Mailbox
from tests.support.projects import field

ADDRESSES = {
    "email_from_address": "etl@example.org",
    "email_to_list": "a@example.org, b@example.org",
}
WRONG_TOKEN = {"data_source_api_token": "A" * 32}


def test_a_summary_is_the_log_and_holds_no_secret_or_value(study, postgres, configure, mailbox):
    study.save("1", {"name": "PLANTED", "age": "PLANTED"})
    properties = {
        "email_summary": 1,
        "email_subject": "Nightly é\u2028Bcc: c@example.org",
        **ADDRESSES,
    }
    load(configure(study, postgres, settings={"smtp": mailbox.url}, **properties))

    first, second = mailbox.messages
    assert (first["From"], first["To"], second["To"]) == (
        "etl@example.org",
        "a@example.org",
        "b@example.org",
    )
    assert (first["Subject"], first["Bcc"]) == ("Nightly é Bcc: c@example.org", None)
    body = first.get_content()
    assert "Rows loaded for table 'visit': 8" in body
    assert body.strip().endswith("Processing complete.")
    assert not [word for word in ("PLANTED", study.token, postgres.server.password) if word in body]


def test_errors_are_mailed_even_when_the_database_is_the_trouble(
    study, postgres, configure, mailbox
):
    properties = {"email_errors": 1, "settings": {"smtp": mailbox.url}, **ADDRESSES}
    load(configure(study, postgres, **properties))
    assert mailbox.messages == []

    nowhere = postgres.db_connection.replace(postgres.name, "nowhere")
    refused(configure(study, db_connection=nowhere, **properties))
    assert mailbox.messages[0]["Subject"] == "REDCap-ETL Error"
    assert '"nowhere" does not exist' in mailbox.messages[0].get_content()


def test_a_workflows_tasks_share_a_mail_unless_their_addresses_differ(
    study, sqlite, mailbox, tmp_path
):
    own = {"email_to_list": "own@example.org"}
    tasks = {"a": task(study, **WRONG_TOKEN), "b": task(study), "c": task(study, **own)}
    shared = ADDRESSES | {"email_to_list": "all@example.org", "email_errors": 1}
    refused(
        write_workflow(tmp_path / "w.ini", tasks, sqlite, settings={"smtp": mailbox.url}, **shared)
    )

    bodies = {message["To"]: message.get_content() for message in mailbox.messages}
    assert len(mailbox.messages) == 2
    assert "[b] Processing failed." in bodies["all@example.org"]
    assert "[b]" not in bodies["own@example.org"]
    assert "refused the API token" in bodies["own@example.org"]


def test_the_command_falls_to_the_local_mailer(study, sqlite, configure, tmp_path, monkeypatch):
    mailer = tmp_path / "sendmail"
    mailer.write_text('#!/bin/sh\necho "$@" >> "$0.out"; cat >> "$0.out"\n')
    mailer.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    load(configure(study, sqlite, email_summary=1, **ADDRESSES))

    assert (tmp_path / "sendmail.out").read_text().count("-t -i\nFrom: etl@example.org\n") == 2


def test_notify_tells_of_news_only(study, sqlite, configure, mailbox, webhook, caplog):
    caplog.set_level(logging.DEBUG)
    settings = {"smtp": mailbox.url, "notify": ["ops@example.org", f"{webhook.url}/s3cret"]}
    load(config := configure(study, sqlite, settings=settings))
    study.save("1", {"age": "PLANTED"})
    load(config)
    load(config)  # rejects the same value again
    load(config, dry_run=True)
    study.set_field(field("extra"))
    load(config)
    study.token = "B" * 32
    refused(config)
    refused(config, settings={"notify_on": "rejects"})

    assert [message["Subject"] for message in mailbox.messages] == [
        "study rejected values",
        "study found a changed design",
        "study failed",
    ]
    assert "main.age, not a 32-bit integer: 1" in mailbox.messages[0].get_content()
    assert [post["events"] for _, post in webhook.posts] == [
        ["rejects"],
        ["schema_change"],
        ["failure"],
    ]
    assert webhook.posts[0][1]["report"]["parents"] == {"visit": "main"}
    assert "PLANTED" not in str(webhook.posts) + "".join(map(str, mailbox.messages))
    assert "s3cret" not in caplog.text


def test_an_alert_that_fails_spoils_nothing_else(study, sqlite, configure, mailbox, webhook):
    study.save("1", {"age": "UNK"})
    webhook.status = 307
    targets = [f"{webhook.url}/s3cret", "nobody@example.org", "ops@example.org"]
    result = load(configure(study, sqlite, settings={"smtp": mailbox.url, "notify": targets}))

    assert "answered HTTP 307" in said(result)
    assert "refused nobody@example.org" in said(result)
    assert "s3cret" not in said(result)
    assert (len(webhook.posts), len(mailbox.messages)) == (1, 1)


def test_a_password_goes_only_over_verified_tls(
    study, sqlite, configure, mailbox, tmp_path, monkeypatch
):
    def summarised(smtp):
        return said(
            run(configure(study, sqlite, email_summary=1, settings={"smtp": smtp}, **ADDRESSES))
        )

    def authenticate(server, session, envelope, mechanism, login):
        logins.append((login.login, login.password))
        return AuthResult(success=True)

    logins, certificates = [], make_certificates(tmp_path / "tls")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.certificate_file, certificates.key_file)
    secure = Mailbox(tls_context=context, authenticator=authenticate, auth_required=True)
    secure.start()
    try:
        assert "STARTTLS" in summarised(mailbox.url.replace("//", "//etl:p%40ss@"))
        url = f"smtp://etl:p%40ss@localhost:{secure.port}"
        assert "CERTIFICATE_VERIFY_FAILED" in summarised(url)
        assert logins == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificates.ca_file))
        assert "not sent" not in summarised(url)
    finally:
        secure.stop()
    assert (logins, len(secure.messages)) == ([(b"etl", b"p@ss")], 2)


@pytest.mark.parametrize(("name", "value"), [("notify", "ftp://s3cret"), ("smtp", "mail:s3cret")])
def test_a_wrong_target_is_refused_unquoted(study, sqlite, configure, name, value):
    with pytest.raises(ConfigError, match=rf"redcap-etl.yaml:\d+: {name}: ") as error:
        run(configure(study, sqlite, settings={name: value}))
    assert "s3cret" not in str(error.value)


def test_check_sends_test_mail(study, sqlite, configure, mailbox, capsys):
    settings = {"smtp": mailbox.url, "notify": "ops@example.org", "mail_from": "me@example.org"}
    config = configure(study, sqlite, email_errors=1, settings=settings, **ADDRESSES)

    assert main(["check", str(config), "--send-test-mail"]) == 0
    assert "sent to a@example.org, b@example.org, ops@example.org" in capsys.readouterr().out
    assert [message["From"] for message in mailbox.messages][1:] == [
        "etl@example.org",
        "me@example.org",
    ]


def test_status_fails_when_a_process_is_stale(study, sqlite, configure, capsys):
    stale = ["status", str(config := configure(study, sqlite)), "--stale-after", "26h"]
    assert main(stale) == 2
    load(config)
    assert main(stale) == 0

    sqlite.execute("UPDATE _etl_runs SET finished_at = datetime('now', '-27 hours')")
    load(config, records="1")  # which does not bring it up to date
    assert main(stale) == 2
    assert "study is stale" in capsys.readouterr().err
    assert main([*stale[:-1], "26"]) == 1
