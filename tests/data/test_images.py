import numpy as np
import pytest
import torch
from PIL import Image

from raytrain_jobs import InputError
from raytrain_jobs.data.images import read_image, upright_size

GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("RGBA", "png"), ("P", "png"), ("CMYK", "tif"), ("16", "png")]
)
def test_every_mode_reads_as_the_same_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(GREY.astype(np.uint16) * 257) if mode == "16" else Image.fromarray(GREY).convert(mode)
    image.save(tmp_path / f"a.{suffix}")
    assert torch.equal(read_image(tmp_path / f"a.{suffix}"), torch.from_numpy(GREY).expand(3, 4, 6))


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_exif_rotation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(
        tmp_path / f"a.{suffix}", exif=exif, **({"quality": 100} if suffix == "jpg" else {})
    )
    assert upright_size(tmp_path / f"a.{suffix}") == (4, 6)
    np.testing.assert_allclose(read_image(tmp_path / f"a.{suffix}")[0].int(), GREY, atol=2)


def test_a_broken_image_is_named(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes((tmp_path / "a.png").read_bytes()[:50])
    with pytest.raises(InputError, match=r"Cannot read the image .*a\.png"):
        read_image(tmp_path / "a.png")
