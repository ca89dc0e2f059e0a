"""A direct timm script, the baseline for `classify`. Arguments: EXAMPLES IMAGES DEVICE MODEL."""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image

*directories, device, name = sys.argv[1:]
if name == "siglip":
    # Reuse the image tower that handful downloaded, converted to timm's parameter names.
    from handful.research.adapters.pretrained import load_pretrained

    model = load_pretrained("siglip2-base-patch16-224").model
else:
    model = timm.create_model(
        "vit_small_patch14_dinov2.lvd142m", pretrained=True, num_classes=0, img_size=224
    )
model.eval().to(device)
config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 224, 224)}
transform = timm.data.create_transform(**config)


@torch.inference_mode()
def embed_images(paths):
    batches = (paths[start : start + 32] for start in range(0, len(paths), 32))
    images = (
        torch.stack([transform(Image.open(path).convert("RGB")) for path in batch_paths])
        for batch_paths in batches
    )
    return torch.nn.functional.normalize(
        torch.cat([model(batch.to(device)).cpu() for batch in images])
    )


examples, images = (sorted(Path(directory).glob("*/*")) for directory in directories)
classes = sorted({path.parent.name for path in examples})
labels = torch.tensor([classes.index(path.parent.name) for path in examples])
features = embed_images(examples)
means = torch.stack([features[labels == label].mean(0) for label in range(len(classes))])
print("path,label")
for path, label in zip(images, torch.cdist(embed_images(images), means).argmin(1), strict=True):
    print(f"{path},{classes[label]}")
