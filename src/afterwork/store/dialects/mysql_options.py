"""Turns the options of a MySQL URL into PyMySQL's arguments. Left as text, "false" would count as true."""

import configparser
import os
import ssl
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

import pymysql
from pymysql.optionfile import Parser

from afterwork.model.errors import ConfigError, unknown_name


class TlsMode(IntEnum):
    DISABLED = 0
    PREFERRED = 1
    REQUIRED = 2
    VERIFY_CA = 3
    VERIFY_IDENTITY = 4


_TRUTHS = dict.fromkeys(("true", "1", "yes", "on", "required"), True)
_TRUTHS |= dict.fromkeys(("false", "0", "no", "off", "none"), False)


def _between(low: float, high: float, value: float) -> float:
    if not low <= value <= high:
        raise ValueError
    return value


_Kind = tuple[Callable[[str], Any], str]
_TEXT: _Kind = (str, "a value")
_BOOLEAN: _Kind = (lambda text: _TRUTHS[text.lower()], "true or false")
_SECONDS: _Kind = (lambda text: _between(0.001, 31_536_000, float(text)), "a number of seconds above 0")
_FILES = ("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key")
_TLS: dict[str, _Kind] = {
    **dict.fromkeys((*_FILES, "ssl_key_password", "ssl_cipher"), _TEXT),
    **dict.fromkeys(("ssl", "ssl_disabled", "ssl_verify_cert", "ssl_verify_identity", "ssl_check_hostname"), _BOOLEAN),
    "ssl_mode": (lambda text: TlsMode[text.upper()], f"one of {', '.join(TlsMode.__members__)}"),
}
# A URL that is shared with the application often has these, which Afterwork sets for itself.
_OVERRULED = ("charset", "collation", "sql_mode", "autocommit", "use_unicode", "binary_prefix")
_KINDS: dict[str, _Kind] = {
    **_TLS,
    **dict.fromkeys((*_OVERRULED, "user", "password", "host", "unix_socket", "bind_address"), _TEXT),
    **dict.fromkeys(("read_default_file", "read_default_group", "init_command", "program_name"), _TEXT),
    **dict.fromkeys(("connect_timeout", "read_timeout", "write_timeout"), _SECONDS),
    "port": (lambda text: _between(1, 65535, int(text)), "a port number"),
    "max_allowed_packet": (int, "a number of bytes"),
    "local_infile": _BOOLEAN,
}


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for name, text in given.items():
        if name not in _KINDS:
            raise ConfigError(unknown_name("MySQL URL option", name, _KINDS))
        read, wanted = _KINDS[name]
        try:
            if not text:  # as from a variable that was not set
                raise ValueError
            options[name] = read(text)
        except (KeyError, ValueError):
            raise ConfigError(f"The MySQL option {name} needs {wanted}.") from None
    _tls_mode(options)
    return options


def connect(arguments: dict[str, Any]) -> Any:
    # TLS that is asked for never passes through a private method.
    return (pymysql.Connection if "ssl" in arguments else _PrefersTls)(**arguments)


class _PrefersTls(pymysql.Connection):
    def _create_ssl_ctx(self, *given: Any, **named: Any) -> Any:
        """PyMySQL takes no context where TLS is only preferred. Any other call is passed on."""
        if given == ({},) and not named:
            return _tls_context(TlsMode.PREFERRED, {})
        return super()._create_ssl_ctx(*given, **named)  # type: ignore[misc]


def driver_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Made anew for each connection, so that renewed certificates are picked up."""
    arguments = {name: value for name, value in options.items() if name not in _TLS and name not in _OVERRULED}
    if "password" in arguments:  # PyMySQL would send Latin-1
        arguments["password"] = arguments["password"].encode()
    if _tls_mode(options) is not TlsMode.DISABLED:
        options = _tls_of_option_file(options) | options
    match mode := _tls_mode(options):
        case TlsMode.DISABLED:
            return arguments | {"ssl_disabled": True}
        case TlsMode.PREFERRED:
            return arguments
    return arguments | {"ssl": _tls_context(mode, options)}


def _tls_mode(options: dict[str, Any]) -> TlsMode:
    """The strictest mode that any option asks for."""
    named = options.get("ssl_mode")
    verifies = options.get("ssl_verify_cert")
    identity = options.get("ssl_verify_identity") or options.get("ssl_check_hostname")
    has_ca = "ssl_ca" in options or "ssl_capath" in options
    says_how = options.keys() & {"ssl_mode", "ssl_verify_cert", "ssl_verify_identity", "ssl_check_hostname"}
    if identity or (has_ca and not says_how):
        implied = TlsMode.VERIFY_IDENTITY
    elif verifies or (has_ca and verifies is None):
        implied = TlsMode.VERIFY_CA
    elif options.get("ssl") or options.keys() & {*_FILES, "ssl_cipher", "ssl_check_hostname"}:
        implied = TlsMode.REQUIRED
    else:
        implied = TlsMode.PREFERRED
    if named is TlsMode.DISABLED or options.get("ssl_disabled") or options.get("ssl") is False:
        if verifies or identity or options.get("ssl") or (named or 0) >= TlsMode.REQUIRED:
            raise ConfigError("The MySQL options both turn TLS off and ask for it.")
        return TlsMode.DISABLED
    return max(implied, named or implied)


def _tls_of_option_file(options: dict[str, Any]) -> dict[str, Any]:
    """PyMySQL passes over a file's `ssl-mode`, and over all its TLS options once the URL has one."""
    if not options.keys() & {"read_default_file", "read_default_group"}:
        return {}
    path, group = options.get("read_default_file", "/etc/my.cnf"), options.get("read_default_group", "client")
    parser = Parser()
    try:
        parser.read(os.path.expanduser(path))
    except configparser.Error:  # whose message quotes the file
        raise ConfigError(f"The MySQL option file {path} is malformed.") from None
    found = {}
    for key, value in parser.items(group) if parser.has_section(group) else ():
        name = key.replace("-", "_").replace("verify_server_cert", "verify_identity")
        if name in _TLS:
            found[name] = "true" if value is None else parser.get(group, key)
    return read_options(found)


def _tls_context(mode: TlsMode, options: dict[str, Any]) -> ssl.SSLContext:
    paths = {name: os.path.expanduser(options[name]) for name in _FILES if name in options}
    try:
        if mode >= TlsMode.VERIFY_CA or paths.keys() & {"ssl_ca", "ssl_capath"}:
            context = ssl.create_default_context(cafile=paths.get("ssl_ca"), capath=paths.get("ssl_capath"))
        else:  # reading the system's authorities takes 30 ms, and nothing would be checked against them
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if "ssl_cert" in paths:
            # With no password at all, OpenSSL would ask for one at the terminal.
            context.load_cert_chain(paths["ssl_cert"], paths.get("ssl_key"), options.get("ssl_key_password", ""))
        if "ssl_cipher" in options:
            context.set_ciphers(options["ssl_cipher"])
    except OSError as error:
        given = ", ".join(f"{name}={options[name]}" for name in (*_FILES, "ssl_cipher") if name in options)
        # OpenSSL's words are the same for a wrong password as for a file that is no key.
        hint = " If the key is encrypted, check ssl_key_password." if "PEM lib" in str(error) else ""
        raise ConfigError(f"MySQL's TLS cannot be set up with {given}: {error.strerror or error}.{hint}") from None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the certificates that MySQL makes for itself would fail
    context.check_hostname = mode is TlsMode.VERIFY_IDENTITY
    context.verify_mode = ssl.CERT_REQUIRED if mode >= TlsMode.VERIFY_CA else ssl.CERT_NONE
    return context
