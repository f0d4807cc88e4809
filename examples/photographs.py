"""Photographs under a latency budget, to a served ONNX file. It writes to the current folder."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

import dubito

# A folder for each class: crops of the two photographs that scikit-learn ships.
rng, SIDE = np.random.default_rng(0), 24
for label, file in {"temple": "china.jpg", "flower": "flower.jpg"}.items():
    photograph = Image.fromarray(load_sample_image(file))
    Path("photos", label).mkdir(parents=True, exist_ok=True)
    for number, (left, top) in enumerate(rng.integers([540, 327], size=(150, 2))):
        crop = photograph.crop((left, top, left + 100, top + 100))
        crop.save(f"photos/{label}/{number}.jpg")

# This learns from scratch. For real photographs add `backbone="auto"`, and drop `image_size`.
model = dubito.Classifier(effort="quick", image_size=SIDE, max_latency_ms=5, random_state=0)
model.fit(*dubito.read_images("photos"))
print(model.architecture_)
model.export_onnx("photos.onnx")


def serve(picture: Image.Image) -> dict[str, object]:
    """The whole service. It needs ONNX Runtime, NumPy and Pillow, and not dubito."""
    import onnxruntime

    session = onnxruntime.InferenceSession("photos.onnx")  # a real service opens it once
    pixels = np.asarray(picture.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC))
    names = ["prediction", "confidence", "decision"]
    outputs = session.run(names, {"images": pixels[None]})
    return {name: output.item() for name, output in zip(names, outputs, strict=True)}


print("A flower:", serve(photograph.crop((260, 150, 360, 250))))
print("Static:", serve(Image.fromarray(rng.integers(256, size=(SIDE, SIDE, 3), dtype=np.uint8))))
