"""The server's TLS context."""

import ssl
from typing import NoReturn

from ...engine.errors import StartupError
from .config import ServerConfig


def tls_context(config: ServerConfig) -> ssl.SSLContext | None:
    """None for plain HTTP."""
    if not config.ssl_certfile:
        if config.ssl_keyfile or config.ssl_ca_certs or config.ssl_cert_reqs or config.ssl_ciphers:
            raise StartupError("The other --ssl flags need --ssl-certfile.")
        return None
    if bool(config.ssl_cert_reqs) != bool(config.ssl_ca_certs):
        raise StartupError("To check clients, give both --ssl-ca-certs and --ssl-cert-reqs 1 or 2.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(config.ssl_cert_reqs)
    flags = "--ssl-certfile and --ssl-keyfile must be a certificate in PEM, and its key"
    try:
        context.load_cert_chain(config.ssl_certfile, config.ssl_keyfile, _refuse_password)
        if config.ssl_ca_certs:
            flags = "--ssl-ca-certs must be certificates in PEM"
            context.load_verify_locations(config.ssl_ca_certs)
        if config.ssl_ciphers:
            flags = "--ssl-ciphers must be a list that `openssl ciphers` takes"
            context.set_ciphers(config.ssl_ciphers)
    except OSError as error:
        raise StartupError(f"Cannot serve HTTPS: {error}. {flags}.") from None
    return context


def _refuse_password() -> NoReturn:
    """OpenSSL would wait for one at the terminal."""
    raise StartupError("The TLS key is encrypted. Give one that is not: openssl pkey -in KEY.")
