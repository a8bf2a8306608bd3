import colorsys
import io
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import autopar
from autopar import dataset as ds
from autopar.dataset import transforms, vision
from autopar.dataset.vision import _images

RECORDED = dict(np.load(Path(__file__).with_name("mindspore_answers.npz")))
"""Four inputs, and MindSpore 2.10's answer to each expression."""
PIXELS = RECORDED["a"]
ROUNDED_DIFFERENTLY = ("CUBIC", "AutoContrast", "Blur", "Sharpness", "Rotation", "Affine", "jpg")


def test_transforms_give_mindspores_answers():
    names = {"v": vision, "t": transforms, "ms": autopar, "np": np, **RECORDED}
    names.update(g=PIXELS[..., :1], f=(PIXELS / 255).astype(np.float32), p=Image.fromarray(PIXELS))
    expressions = [key for key in RECORDED if not key.isidentifier()]
    assert len(expressions) > 200
    for expression in expressions:
        expected, actual = RECORDED[expression], np.asarray(eval(expression, names))
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), expression
        if expected.dtype.kind == "U":
            np.testing.assert_array_equal(actual, expected)
            continue
        is_rounded = expected.dtype == np.uint8 and any(word in expression for word in ROUNDED_DIFFERENTLY)
        np.testing.assert_allclose(
            actual.astype(float), expected, atol=1 if is_rounded else 1e-5, err_msg=expression
        )


@pytest.mark.parametrize("turn", [-0.2, 0.3])
def test_hue_turns_as_colorsys_says(turn):
    image = PIXELS / 255
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3)]
    expected = np.reshape([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv], image.shape)
    adjust = vision.RandomColorAdjust(hue=(turn, turn))
    np.testing.assert_allclose(adjust(image), expected, atol=1e-5)
    np.testing.assert_allclose(np.asarray(adjust(Image.fromarray(PIXELS))), expected * 255, atol=12)


def draws(transform, image, count=200):
    np.random.seed(0)
    return [transform(image) for _ in range(count)]


def test_random_transforms_cover_their_ranges():
    grid = np.arange(30, dtype=np.uint8).reshape(5, 6)
    assert {each[0, 0] for each in draws(vision.RandomCrop((3, 4)), grid)} == set(grid[:3, :3].flat)
    assert 40 < sum(each[0, 0] == 5 for each in draws(vision.RandomHorizontalFlip(0.3), grid)) < 80
    assert {each.max() for each in draws(vision.RandomPosterize((1, 3)), grid | 255)} == {128, 192, 224}
    crop = vision.RandomResizedCrop(40, (0.25, 0.5), (1, 1), vision.Inter.NEAREST)
    areas = [len(np.unique(each)) / 400 for each in draws(crop, np.arange(400).reshape(20, 20))]
    assert (min(areas), max(areas)) == pytest.approx((0.25, 0.5), abs=0.02)
    ones = np.ones((3, 20, 20), np.float32)
    erased = [1 - each.mean() for each in draws(vision.RandomErasing(1.0, (0.25, 0.25), (1, 1)), ones)]
    assert set(erased) == {0.25} and ones.all()
    assert max((each == 0).sum() for each in draws(vision.CutOut(4, is_hwc=False), ones)) == 3 * 16
    double, next_one = (lambda x: 2 * x), (lambda x: x + 1)
    assert set(draws(transforms.RandomChoice([double, next_one]), 3)) == {6, 4}
    assert set(draws(transforms.RandomOrder([double, next_one]), 3)) == {7, 8}
    assert set(draws(transforms.RandomApply([double, next_one]), 3)) == {3, 7}


def test_an_image_and_its_mask_get_the_same_numbers():
    for image, mask in draws(lambda x: vision.RandomCrop(4)(x, x[..., 0]), PIXELS, 5):
        np.testing.assert_array_equal(image[..., 0], mask)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: vision.Resize(4)(RECORDED["png"]), r"need Decode\(\) first"),
        (lambda: vision.Decode()(PIXELS), "decoded already"),
        (lambda: vision.Decode()(RECORDED["png"][:99]), "can't be decoded"),
        (lambda: vision.Normalize([0, 0, 0], [1, 1, 1])(PIXELS.T), "is_hwc=True"),
        (lambda: vision.RandomCrop(12)(PIXELS), "pad_if_needed"),
        (lambda: vision.RandomColorAdjust(hue=(0, 1)), "'hue'"),
        (lambda: transforms.OneHot(3)(3), "below 3"),
        (lambda: ds.NumpySlicesDataset([1]).map(vision.HWC2CHW), "instance"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises((TypeError, ValueError), match=message):
        use()


def test_without_pillow_arrays_work_and_decoding_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    monkeypatch.setattr(_images, "pillow", _images.pillow.__wrapped__)
    assert vision.Resize((4, 5))(PIXELS).shape == (4, 5, 3)
    with pytest.raises(ImportError, match=r"autopar\[vision\]"):
        vision.Decode()(RECORDED["png"])


def rows(dataset):
    return list(dataset.create_tuple_iterator(output_numpy=True))


def test_an_image_folder(tmp_path):
    for level, name in enumerate(["ant/z.png", "bee/10.png", "bee/2.png", "dog/1.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (3, 2), level).save(tmp_path / name)
    (tmp_path / "cat").mkdir()
    (tmp_path / "dog/notes.txt").write_text("no image")

    def read(**options):
        folder = ds.ImageFolderDataset(tmp_path, decode=True, **{"extensions": [".png"], **options})
        return [(image[0, 0, 2], label) for image, label in rows(folder)]

    assert read(shuffle=False) == [(0, 0), (1, 1), (2, 1), (3, 3)]
    assert read(shuffle=False, class_indexing={"dog": 5, "ant": 7}) == [(0, 7), (3, 5)]
    assert read(sampler=ds.PKSampler(2)) == [(0, 0), (0, 0), (1, 1), (2, 1), (3, 3), (3, 3)]
    assert read(shuffle=False, decrypt=lambda _: (tmp_path / "dog/1.png").read_bytes())[:2] == [
        (3, 0),
        (3, 1),
    ]
    with pytest.raises(ValueError, match=r"notes\.txt can't be decoded"):
        read(extensions=None)
    folder = ds.ImageFolderDataset(tmp_path, shuffle=False)
    assert folder.batch(2).num_classes() == 4 and folder.output_types() == [np.uint8, np.int32]
    assert Image.open(io.BytesIO(rows(folder)[0][0])).size == (3, 2)


@pytest.mark.parametrize(
    ("reader", "files", "labels"),
    [
        (ds.Cifar10Dataset, ("data_batch_1", "test_batch"), [7]),
        (ds.Cifar100Dataset, ("train", "test"), [7, 99]),
    ],
)
def test_cifar_files(tmp_path, reader, files, labels):
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    for name, image in zip(files, images, strict=True):
        (tmp_path / f"{name}.bin").write_bytes(bytes(labels) + image.transpose(2, 0, 1).tobytes())
    ((image, *found),) = rows(reader(tmp_path, "test"))
    np.testing.assert_array_equal(image, images[1], strict=True)
    np.testing.assert_array_equal(found, np.array(labels, np.uint32), strict=True)
    assert len(reader(tmp_path)) == 2
    (tmp_path / f"{files[0]}.bin").write_bytes(b"short")
    with pytest.raises(ValueError, match=f"{files[0]}.bin is cut short"):
        reader(tmp_path)
