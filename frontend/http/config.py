"""The options of the HTTP server."""

from typing import Annotated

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
