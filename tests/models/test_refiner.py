import torch
import torch.nn.functional as F

from dino_extend.core.batch import Labels, join_labels
from dino_extend.core.boxes import iou, with_sides_moved
from dino_extend.models.add_ons.refiner import (
    CELLS,
    CONTEXT,
    Refiner,
    TrainingImage,
    _crop_map,
    _crop_pixels,
    _gathered,
)


def test_a_small_crop_of_the_maps_is_bilinear_sampling():
    maps, box = torch.randn(1, 12, 16, 32), torch.tensor([0.4, 0.6, 0.2, 0.3])
    x, y = (box[axis] + ((torch.arange(CELLS) + 0.5) / CELLS - 0.5) * CONTEXT * box[2 + axis] for axis in (0, 1))
    grid = 2 * torch.stack(torch.meshgrid(x, y, indexing="ij"), dim=-1)[None] - 1
    expected = F.grid_sample(maps.permute(0, 3, 1, 2), grid, align_corners=False).permute(0, 2, 3, 1)
    torch.testing.assert_close(_crop_map(maps, box[None, None])[0], expected)


def test_an_export_samples_the_same_pixels_as_pytorch():
    torch.manual_seed(0)
    pixels, boxes = torch.rand(2, 3, 19, 31), torch.rand(2, 20, 4)  # many reach over the edge
    boxes[0, 0] = 0
    torch.testing.assert_close(_gathered(pixels, boxes), _crop_pixels(pixels, boxes), atol=1e-5, rtol=0)


def test_it_learns_from_one_label_to_move_a_box_onto_its_object():
    torch.manual_seed(0)
    pixels, patches, box = torch.zeros(1, 3, 48, 64), torch.zeros(1, 3, 4, 5), torch.tensor([[0.5, 0.5, 0.25, 0.5]])
    pixels[..., 12:36, 24:40] = 1
    labels = Labels(box, *map(torch.tensor, ([0], [1.0], [False], [False])))
    image = TrainingImage(pixels, patches, box, torch.ones(1), join_labels([labels], torch.tensor([[True]])))
    refiner = Refiner(1, 5)
    optimizer = torch.optim.Adam(refiner.parameters(), 2e-3)
    for _ in range(150):
        optimizer.zero_grad()
        refiner.loss([image]).total.backward()
        optimizer.step()
    rough = with_sides_moved(box, torch.tensor([0.04, -0.06, 0.03, 0.05]))
    logits, shifts = refiner.eval()(pixels, patches, torch.cat([rough, box])[None])
    assert iou(rough, box) < 0.65 and iou(with_sides_moved(rough, shifts[0, 0]), box) > 0.85
    assert logits[0, 0] < logits[0, 1]
