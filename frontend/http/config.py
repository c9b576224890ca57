"""The options of the HTTP server."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from ...engine.config import flag, topic

Text = Annotated[str, Meta(min_length=1)]  # an unset shell variable must not open the server


class ServerConfig(Struct, frozen=True, kw_only=True):
    host: Annotated[
        Text, topic("server"), flag("The address to listen on", "--server-name", value="ADDRESS")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), flag("0 takes a free one", "--server-port")] = 8000
    api_key: Annotated[
        list[Text], flag("Keys to require; also VERGENCE_API_KEY", "--api-keys", value="KEY")
    ] = []
    served_model_name: Annotated[
        list[Text],
        flag("Names that the model answers to; by default MODEL", "--model-name", value="NAME"),
    ] = []
    allowed_origins: Annotated[
        list[str],
        flag("Web origins whose pages may call the API, or *", "--allow-origins", value="URL"),
    ] = []
    root_path: Annotated[
        str,
        Meta(pattern=r"^(/[\w.~-]+)*/?$"),
        flag("The path under which a proxy shows the server, such as /vision", value="PATH"),
    ] = ""
    ssl_certfile: Annotated[
        Text | None, flag("Serve HTTPS, with this certificate chain in PEM", value="FILE")
    ] = None
    ssl_keyfile: Annotated[
        Text | None, flag("Its private key, if that file does not hold it", value="FILE")
    ] = None
    ssl_ca_certs: Annotated[
        Text | None, flag("The authorities that sign clients' certificates", value="FILE")
    ] = None
    ssl_cert_reqs: Annotated[
        Literal[0, 1, 2], flag("A client's certificate is not asked for, optional, or required")
    ] = 0
    ssl_ciphers: Annotated[Text | None, flag("For TLS 1.2, as OpenSSL lists them")] = None
    data_dir: Annotated[
        str | None,
        flag("The folder of batch jobs; by default ~/.local/share/vergence", value="DIR"),
    ] = None
    response_store_gb: Annotated[
        float, Meta(ge=0, le=1e9), flag("Memory for the responses that previous_response_id names")
    ] = 0.25
    drain_timeout: Annotated[
        float,
        Meta(ge=0, le=1e9),
        flag("Seconds that open requests get after SIGTERM", "--shutdown-timeout"),
    ] = 30.0
