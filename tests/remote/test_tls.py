"""A token means TLS: what others can see, who can drive a rig, and what each mismatch is told."""

import hashlib
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import pytest

from safe_external_env import LinkError, PolicyClient, PolicyServer, connect
from safe_external_env.remote import tls, tokens
from safe_external_env.remote.client import dialer
from testkit.envs import ACTIONS, OBSERVATIONS, Rig, endless, eventually, obs
from testkit.proxy import Proxy
from testkit.servers import PATIENCE, Server, answering

from ..cli.commands import NO_RAY, ROOT, run

TOKEN, OPERATORS = "the token of the clients", "the token of the operators"
HANDSHAKE, CHANGE_CIPHER, ENCRYPTED = 22, 20, 23


def record_types(stream):
    """Of the TLS records that make up the whole stream."""
    types = []
    while stream:
        assert stream[1] == 3, "this is no TLS record"
        types.append(stream[0])
        stream = stream[5 + int.from_bytes(stream[3:5], "big") :]
    return types


@pytest.mark.parametrize("encrypted", [True, False])
def test_a_proxy_sees_only_tls_unless_that_is_turned_off(encrypted, monkeypatch):
    monkeypatch.setenv(tokens.CLIENT, TOKEN)
    monkeypatch.setenv(tokens.OPERATOR, OPERATORS)
    options, flags = ({}, []) if encrypted else ({"ssl": False}, ["--no-tls"])
    with answering(Server(token=TOKEN, operator_token=OPERATORS, **options)) as server, Proxy(server.port) as proxy:
        proxy.recorded = {}
        assert connect(Rig(endless), proxy.address, inference_mode="remote", episodes=2, name="left", **options).ended
        assert "left" in run("status", proxy.address, *flags).out
    streams = list(proxy.recorded.values())
    assert len(streams) == 4 and any(b"left" in stream for stream in streams) != encrypted
    for stream in streams if encrypted else ():
        first, *rest = record_types(stream)
        assert first == HANDSHAKE and set(rest) == {CHANGE_CIPHER, ENCRYPTED}  # In TLS 1.2, more would be readable.


@pytest.mark.parametrize("has", ["another token", "the operator's token", "the right certificate and no key"])
def test_a_server_without_the_token_gets_nothing_past_the_handshake(has, tmp_path):
    from cryptography.hazmat.primitives import serialization

    if has == "the right certificate and no key":
        # All that anyone can learn by connecting is the certificate. Here it is shown behind the impostor's own.
        key, encoding = tls._key("a guess", tls.CLIENT), serialization.Encoding.PEM
        own = key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        chain = tls._certificate(key, tls.CLIENT) + tls._certificate(tls._key(TOKEN, tls.CLIENT), tls.CLIENT)
        (tmp_path / "pem").write_bytes(chain + own)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tmp_path / "pem")
    else:
        context = tls.server_context({tls.CLIENT: "a guess"} if has == "another token" else {tls.OPERATOR: TOKEN})
    heard = []

    def pose():
        try:
            with context.wrap_socket(listening.accept()[0], server_side=True) as connection:
                heard.append(connection.recv(4096))
        except OSError:
            heard.append(b"")

    env = Rig(endless)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        impostor = threading.Thread(target=pose)
        impostor.start()
        address = f"ws://127.0.0.1:{listening.getsockname()[1]}"
        pytest.raises(LinkError, connect, env, address, token=TOKEN).match("does not know the token")
        impostor.join()
    assert heard == [b""] and env.episode_stats().started == 0


@pytest.mark.parametrize(
    ("at_server", "scheme", "at_client", "remedy"),
    [
        ({}, "wss", {}, "ws://"),
        ({}, "ws", {"token": TOKEN}, f"unset {tokens.CLIENT}"),
        ({}, "ws", {"token": TOKEN, "ssl": False}, "Give it the same token"),
        ({"token": TOKEN}, "ws", {}, "token="),
        ({"token": TOKEN}, "ws", {"token": TOKEN, "ssl": False}, "leave out ssl=False"),
        ({"token": TOKEN}, "wss", {"token": TOKEN}, "ws://"),
        ({"token": TOKEN, "ssl": False}, "ws", {"token": TOKEN}, "pass ssl=False"),
        ({"ssl": "own"}, "ws", {}, "wss://"),
        ({"ssl": "own", "token": TOKEN}, "ws", {"token": TOKEN}, "wss://"),
        ({"ssl": "own"}, "wss", {}, "Pass ssl= with a context that trusts its certificate"),
    ],
)
def test_ends_that_disagree_are_told_the_remedy_at_once(at_server, scheme, at_client, remedy, certificates):
    if at_server.get("ssl"):
        at_server = {**at_server, "ssl": certificates.server}
    with (
        answering(Server(**at_server)) as server,
        PolicyClient(f"{scheme}://127.0.0.1:{server.port}", "remote", **at_client) as client,
    ):
        error = pytest.raises(LinkError, client.start_episode, timeout=PATIENCE)
        assert error.type is LinkError
        assert error.match(remedy) and "in time" not in str(error.value) and not server.episode_stats().started


def test_a_certificate_of_ones_own_serves_clients_and_commands(certificates, monkeypatch, tmp_path):
    monkeypatch.setenv(tokens.OPERATOR, OPERATORS)
    certificates.authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with answering(Server(ssl=certificates.server, token=TOKEN, operator_token=OPERATORS)) as server:
        with PolicyClient(server.address, "remote", ssl=certificates.client, token=TOKEN) as client:
            assert client.get_action(client.start_episode(), obs(6)) == 6
        status, _, error = run("pause", server.address)
        assert status == 1 and "--ca-file" in error and "ssl=" not in error
        for bad in (tmp_path / "missing.pem", __file__):
            status, _, error = run("pause", server.address, "--ca-file", bad)
            assert status == 2 and str(bad) in error
        assert run("pause", server.address, "--ca-file", tmp_path / "ca.pem").status == 0
        assert server.episode_stats().paused


def test_a_server_with_only_an_operators_token_serves_plain_clients(monkeypatch):
    monkeypatch.setenv(tokens.OPERATOR, OPERATORS)
    with answering(Server(operator_token=OPERATORS)) as server, PolicyClient(server.address, "remote") as client:
        client.start_episode()
        assert "1 open" in run("status", server.address).out


def test_only_connect_reads_the_variable_and_only_if_no_token_is_passed(monkeypatch):
    monkeypatch.setenv(tokens.CLIENT, "left over")
    with answering(Server(token="é\ud800")) as server:
        assert connect(Rig(endless), server.address, inference_mode="remote", episodes=1, token="é\ud800").ended
    with answering(Server()) as server, PolicyClient(server.address, "remote") as client:
        client.start_episode()


@pytest.mark.parametrize("hangs_up", [False, True])
@pytest.mark.parametrize(("scheme", "remedy"), [("ws", "pass ssl=False"), ("wss", "ws://")])
def test_a_client_whose_handshake_gets_no_answer_names_the_remedy_while_it_waits(
    scheme, remedy, hangs_up, monkeypatch, caplog
):
    """A server without TLS may wait for the end of a line that never comes."""
    monkeypatch.setattr(dialer, "HELLO_WAIT", PATIENCE if hangs_up else 0)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = f"{scheme}://127.0.0.1:{listening.getsockname()[1]}"
        with PolicyClient(address, "remote", token=TOKEN, link_timeout=0.1):
            if hangs_up:
                with listening.accept()[0] as connection:
                    connection.recv(2**16)
            eventually(lambda: "Waiting for the server" in caplog.text)
    assert remedy in caplog.text


def test_the_health_check_needs_no_tls_and_an_idle_connection_holds_nothing_up():
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with answering(Server(token=TOKEN)) as server:
        idle = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        with opener.open(f"http://127.0.0.1:{server.port}/healthz", timeout=PATIENCE) as reply:
            assert reply.read() == b"ok\n"
    with idle:
        assert idle.recv(1) == b""


def test_the_certificate_is_the_same_in_every_release_and_holds_at_any_date():
    with answering(Server(token=TOKEN)) as server:
        context = tls.client_context(TOKEN, tls.CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default of Python 3.13.
        plain = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
        with context.wrap_socket(plain, server_hostname=tls.CLIENT) as connection:
            fields, encoded = connection.getpeercert(), connection.getpeercert(binary_form=True)
    assert (fields["notBefore"], fields["notAfter"]) == ("Jan  1 00:00:00 1950 GMT", "Dec 31 00:00:00 9999 GMT")
    assert hashlib.sha256(encoded).hexdigest()[:16] == "ec856623143a64cd"


def test_no_key_reaches_the_disk_unencrypted_and_no_file_is_left(monkeypatch, tmp_path):
    def load_cert_chain(context, path, password):
        written.append(Path(path).read_bytes())
        load(context, path, password=password)

    load, written = ssl.SSLContext.load_cert_chain, []
    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", load_cert_chain)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("SSLKEYLOGFILE", str(tmp_path / "keys"))
    with answering(Server(token=TOKEN)) as server, PolicyClient(server.address, "remote", token=TOKEN) as client:
        client.start_episode()
        assert not list(tmp_path.iterdir())
    [pem] = written
    assert b"BEGIN ENCRYPTED PRIVATE KEY" in pem and b"BEGIN PRIVATE KEY" not in pem


@pytest.mark.parametrize("short", ["token", "operator_token"])
def test_a_short_token_keys_no_server_that_other_machines_reach(short):
    """None of these servers is started, so none listens."""
    options = {"host": "0.0.0.0", "token": TOKEN, "operator_token": OPERATORS, short: "x" * 15}
    pytest.raises(ValueError, PolicyServer, ACTIONS, OBSERVATIONS, **options).match(f"short a {short} .*16")
    for change in ({short: "x" * 16}, {"ssl": False}):
        PolicyServer(ACTIONS, OBSERVATIONS, **{**options, **change}).close()


def test_a_bad_ssl_argument_is_refused():
    pytest.raises(TypeError, Server, ssl=True).match("ssl must be")
    pytest.raises(TypeError, PolicyClient, "127.0.0.1:1", ssl="ca.pem").match("ssl must be")
    pytest.raises(ValueError, PolicyClient, "wss://127.0.0.1:1", ssl=False).match("ws://")


def test_cryptography_is_not_needed_without_a_token():
    code = """
sys.modules["cryptography"] = None
from safe_external_env import PolicyClient
from testkit.servers import Server, answering
with answering(Server()) as server, PolicyClient(server.address, "remote") as client:
    client.start_episode()
"""
    subprocess.run([sys.executable, "-c", NO_RAY + code], cwd=ROOT, check=True, timeout=2 * PATIENCE)
