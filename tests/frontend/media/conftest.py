from itertools import accumulate

import pytest

from vergence.engine.config import EngineConfig
from vergence.frontend.families import ItemShape, SmolVLM
from vergence.frontend.media.loader import MediaLoader
from vergence.frontend.media.opening import MediaRequest
from vergence.frontend.telemetry.trace import RequestTrace

# Leaves an image of 48 x 48 pixels as it is.
ONE_TILE = SmolVLM(
    tile=ItemShape(1, 48, 48, 9, 9), resample=1, longest_edge=48, do_image_splitting=False
)


class Loader(MediaLoader):
    async def load(self, *sources, trusted=False, **settings):
        """The first item of each image."""
        preprocessor = ONE_TILE.configure(settings)
        requests = [MediaRequest(s, preprocessor, f"images[{i}]") for i, s in enumerate(sources)]
        async with self.open(requests, trusted, RequestTrace()) as images:
            decoded, media = await self.decode(images)
        if not all(item.has_pixels for item in decoded):  # as after a miss in the core
            media.drop_pixels()
            await media.restore_pixels()
            restored = {item.digest: item for item in media.items}
            decoded = [restored[item.digest] for item in decoded]
        media.release()
        firsts = accumulate((len(image.layout.items) for image in images[:-1]), initial=0)
        return [decoded[first] for first in firsts]


@pytest.fixture(scope="session")
def allowed_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="session")
async def shared_loader(allowed_folder):
    config = EngineConfig(
        allowed_local_media_path=str(allowed_folder), allowed_media_domains=["127.0.0.1"]
    )
    loader = Loader(config)
    loader.start()
    yield loader
    await loader.close()


@pytest.fixture
def loader(shared_loader):
    yield shared_loader
    assert shared_loader.pixels.used == shared_loader.fetched.used == 0
