"""Tests of NMS, prior matching, the loss, mAP and prior fitting against naive or third-party implementations."""

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import hybridc
from hybridc.data import load_data
from hybridc.graph import load_spec
from hybridc.tasks import build_objective
from hybridc.tasks.detect.average_precision import compute_average_precision
from hybridc.tasks.detect.boxes import apply_nms, compute_iou
from hybridc.tasks.detect.objective import match_priors
from hybridc.tasks.detect.priors import fit_priors
from support.labelled_windows import DETECTOR_SPEC, make_box_window


def sample_boxes(rng, box_count, max_offset=60, side_range=(5, 25)):
    top_left = rng.uniform(0, max_offset, (box_count, 2))
    return np.hstack([top_left, top_left + rng.uniform(*side_range, (box_count, 2))]).astype(np.float32)


def sample_detections_and_targets(seed, *, separated):
    """Return noisy detections, of shape `(30, 24, 6)`, and their ground truth, of shape `(30, 5, 5)`.

    With `separated`, no detection overlaps two ground-truth boxes, so the matching rules of VOC and COCO agree.
    """
    rng = np.random.default_rng(seed)
    targets, detections = np.full((30, 5, 5), -1, np.float32), np.full((30, 24, 6), -1, np.float32)
    for target_rows, detection_rows in zip(targets, detections, strict=True):
        box_count = rng.integers(6)
        offsets = separated * 100 * np.arange(box_count)[:, None]
        target_rows[:box_count, :4] = sample_boxes(rng, box_count, 12, (14, 25)) + offsets
        target_rows[:box_count, 4] = rng.integers(3, size=box_count)
        copies = target_rows[rng.integers(box_count, size=3 * box_count)] if box_count else target_rows[:0]
        boxes = np.vstack([copies[:, :4] + rng.normal(0, 1.5, (len(copies), 4)), sample_boxes(rng, 3)])
        labels = np.append(copies[:, 4], rng.integers(4, size=3))
        rows = np.column_stack([boxes, rng.random(len(boxes)), labels])
        detection_rows[: len(rows)] = rows[np.argsort(-rows[:, 4])]
    return detections, targets


def iterate_coco_annotations(samples, class_column):
    """Yield each box in COCO's format. A difficult box gets an area outside the evaluated range."""
    for image_id, rows in enumerate(samples.tolist()):
        for row in rows:
            (x0, y0, x1, y1), label = row[:4], row[class_column]
            score_or_difficult = sum(row[4:]) - label
            if label >= 0:
                annotation = {"image_id": image_id, "category_id": int(label), "bbox": [x0, y0, x1 - x0, y1 - y0]}
                yield annotation | {"score": score_or_difficult, "area": 1 + 1e11 * score_or_difficult, "iscrowd": 0}


def compute_pycocotools_map(detections, targets, **parameters):
    ground_truth = COCO()
    annotations = iterate_coco_annotations(targets, class_column=4)
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(targets))],
        "categories": [{"id": index} for index in range(4)],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    ground_truth.createIndex()
    results = ground_truth.loadRes(list(iterate_coco_annotations(detections, class_column=5)))
    evaluation = COCOeval(ground_truth, results, "bbox")
    vars(evaluation.params).update(parameters, areaRng=[[0, 1e10]], maxDets=[100])
    evaluation.evaluate()
    evaluation.accumulate()
    precisions = evaluation.eval["precision"]
    return precisions[precisions >= 0].mean()


def compute_prior_ious(model, priors, boxes):
    """Set the prior sizes of `model`, and return the IoU matrix of shape `(priors, boxes)`."""
    model.head.detector.sizes.copy_(torch.tensor(priors.sizes))
    centers, sizes = model.head.detector.compute_priors().split(2, 1)
    return compute_iou(torch.cat([centers - sizes / 2, centers + sizes / 2], 1), torch.tensor(boxes).float())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(4))
def test_map_matches_pycocotools(seed):
    detections, targets = sample_detections_and_targets(seed, separated=False)
    actual = compute_average_precision(torch.tensor(detections), torch.tensor(targets), 4)
    assert 0.1 < actual["coco_map"] == pytest.approx(compute_pycocotools_map(detections, targets), abs=1e-6)
    assert actual["class_ap"][3] is None

    detections, targets = sample_detections_and_targets(seed, separated=True)
    actual = compute_average_precision(torch.tensor(detections), torch.tensor(targets), 4)
    expected = compute_pycocotools_map(detections, targets, iouThrs=np.array([0.5]), recThrs=np.linspace(0, 1, 20001))
    assert actual["map"] == pytest.approx(expected, abs=2e-4)


def test_voc_matches_detection_only_to_highest_iou_box():
    targets = torch.tensor([[[0.0, 0, 10, 10, 0], [2, 0, 12, 10, 0]]])
    detections = torch.tensor([[[0, 0, 10, 10, 0.9, 0], [0.5, 0, 10.5, 10, 0.8, 0]]])
    assert compute_average_precision(detections, targets, 1)["map"] == 0.5
    no_detections = torch.full((1, 3, 6), -1.0)
    assert compute_average_precision(no_detections, targets, 1) == {"map": 0, "coco_map": 0, "class_ap": [0]}


@pytest.mark.parametrize("seed", range(5))
def test_nms_matches_greedy_loop(seed):
    rng = np.random.default_rng(seed)
    output = torch.tensor(np.hstack([sample_boxes(rng, 90, 20, (12, 20)), rng.normal(0, 2, (90, 3))])).float()
    scores = output[:, 4:].softmax(1)[:, 1:]
    candidates = [(float(score), prior_index, label) for (prior_index, label), score in np.ndenumerate(scores)]
    expected = []
    for score, prior_index, label in sorted(candidates, reverse=True):
        same_class_boxes = torch.tensor([row[:4] for row in expected if row[5] == label]).view(-1, 4)
        if score >= 0.1 and (compute_iou(output[None, prior_index, :4], same_class_boxes) <= 0.45).all():
            expected.append([*output[prior_index, :4].tolist(), score, label])
    assert 5 < len(expected) < 80
    torch.testing.assert_close(apply_nms(output, (99, 99), 0.1, 0.45), torch.tensor(expected))
    assert apply_nms(output, (99, 99), 1.1, 0.45).shape == (0, 6)


def test_each_box_matches_distinct_prior():
    priors = torch.tensor([[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 20, 40, 40], [50, 50, 60, 60], [24, 24, 48, 48]])
    boxes = torch.tensor([[0.0, 0, 10, 10], [25, 25, 27, 27], [25, 25, 28, 28]])
    prior_indices, box_indices = match_priors(priors, boxes, 0.5)
    assert (prior_indices.tolist(), box_indices.tolist()) == ([0, 1, 2, 4], [0, 0, 1, 2])


def test_loss_uses_three_hard_negatives_per_match_and_ssd_offsets():
    model = hybridc.compile(DETECTOR_SPEC, {"task.prior_sizes": [[4, 9, 2], [8, 18, 1]], "task.match_iou": 0.99})
    centers, sizes = model.head.detector.compute_priors().split(2, 1)
    outputs = torch.cat([centers - sizes / 2, centers + sizes / 2, torch.zeros(len(sizes), 3)], 1)[None]
    outputs[0, 10:20, 4] = -torch.arange(10.0)
    targets = torch.tensor([[[*outputs[0, 100, :4], 1], [-1] * 5]])
    outputs[0, 100, [0, 2]] += 0.05 * sizes[100, 0]
    negative_loss = -outputs[0, 17:20, 4:].log_softmax(1)[:, 0].sum().item()
    positive_loss = np.log(3) + 0.5**2 / 2
    objective = build_objective(model)
    assert objective.loss(outputs, targets).item() == pytest.approx(negative_loss + positive_loss, rel=1e-5)
    assert objective.loss(outputs, targets[:, 1:]).item() == pytest.approx(negative_loss, rel=1e-5)


@pytest.mark.slow
def test_tuned_priors_cover_rare_boxes_unlike_paper_priors(root):
    model, rng = hybridc.compile(root / "specs" / "detect" / "vgg.yaml"), np.random.default_rng(0)
    boxes = np.vstack([sample_boxes(rng, 500, 200, (22, 30)), sample_boxes(rng, 40, 150, (70, 80)), [[0, 0, 200, 50]]])
    tuned_priors, paper_priors, ssd_priors = (
        fit_priors(model.graph, boxes, method) for method in ("tuned", "paper", "ssd")
    )
    assert tuned_priors.matched > max(0.97, paper_priors.matched, ssd_priors.matched) and tuned_priors.too_large == 1
    assert paper_priors.paper_objective > ssd_priors.paper_objective

    for priors in (tuned_priors, paper_priors):
        min_sides, max_sides, _ = zip(*priors.sizes, strict=True)
        assert all(side <= 0.9 * field + 0.01 for side, field in zip(max_sides, [34, 38, 62, 110], strict=True))
        assert max_sides[:-1] == min_sides[1:]
        iou = compute_prior_ious(model, priors, boxes)
        assert priors.mean_iou == pytest.approx(iou.amax(0).mean().item(), abs=1e-4)
        best_iou = iou.amax(1)
        assert priors.paper_objective == pytest.approx((best_iou + 2 * (best_iou >= 0.5)).mean().item() / 3, abs=0.06)


@pytest.mark.parametrize(("side_range", "expected_method"), [((6, 8), "tuned"), ((15, 23), "ssd")])
def test_default_priors_are_no_worse_than_ssd_on_unseen_boxes(side_range, expected_method):
    """The larger boxes exceed every receptive field, which bounds the sizes that tuning can select."""
    model, rng = hybridc.compile(DETECTOR_SPEC), np.random.default_rng(0)
    train_boxes, test_boxes = (sample_boxes(rng, 200, 24 - side_range[1], side_range) for _ in range(2))
    ssd_priors = fit_priors(model.graph, train_boxes, "ssd")
    default_priors = fit_priors(model.graph, train_boxes, model.spec.task.priors)

    def compute_scores(priors):
        best_iou = compute_prior_ious(model, priors, test_boxes).amax(0)
        return torch.stack([best_iou.mean(), (best_iou >= 0.5).float().mean()])

    assert (compute_scores(default_priors) >= compute_scores(ssd_priors)).all()
    assert default_priors.method == expected_method


def test_voc_ignores_difficult_boxes_and_their_detections():
    targets = torch.tensor([[[0.0, 0, 10, 10, 0, 1], [20, 0, 30, 10, 0, 0], [40, 0, 50, 10, 0, 1], [0, 0, 9, 9, 1, 1]]])
    difficult_box_detections = [[0, 0, 10, 10, 0.9, 0], [1, 0, 10, 10, 0.8, 0]]
    detections = torch.tensor([[*difficult_box_detections, [70, 0, 80, 10, 0.7, 0], [20, 0, 30, 10, 0.6, 0]]])
    assert compute_average_precision(detections, targets, 2)["class_ap"] == [0.5, None]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_coco_difficult_boxes_match_pycocotools_area_filter():
    detections, targets = sample_detections_and_targets(0, separated=False)
    flagged_targets = np.dstack([targets, np.random.default_rng(0).random(targets.shape[:2]) < 0.3])
    actual = compute_average_precision(torch.tensor(detections), torch.tensor(flagged_targets), 4)["coco_map"]
    assert actual == pytest.approx(compute_pycocotools_map(detections, flagged_targets), abs=1e-6)
    assert actual != pytest.approx(compute_pycocotools_map(detections, targets), abs=0.01)


@pytest.mark.parametrize(("version", "expected_flags"), [(2, [[1], [0]]), (1, [[], []])])
def test_voc_difficult_flag_depends_on_spec_version(tmp_path, version, expected_flags):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    objects = f"<object><name>a</name><difficult>1</difficult>{box}</object><object><name>b</name>{box}</object>"
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "frame.xml").write_text(f"<annotation>{objects}</annotation>")
    np.save(tmp_path / "test" / "frame.npy", make_box_window(np.random.default_rng(0))[0])
    spec = load_spec(DETECTOR_SPEC, {"version": version, "data.path": str(tmp_path)})
    assert load_data(spec).test.targets[0, :, 5:].tolist() == expected_flags


def test_prophesee_protocol_excludes_warmup_and_small_boxes(tmp_path):
    rows = [
        "t_ms,x,y,w,h,class",
        "500,3,7,40,40,0",  # within the first 0.5 s
        "508,3,7,10,29,0",  # at the minimum side, and just above the minimum diagonal
        "516,3,7,9,60,0",  # below the minimum side
        "524,3,7,21,21,0",  # below the minimum diagonal
        "524,43,7,18,24,1",  # at the minimum diagonal
    ]
    (tmp_path / "test").mkdir()
    (tmp_path / "test" / "drive_bbox.csv").write_text("".join(f"{row}\n" for row in rows))
    rng = np.random.default_rng(0)
    events = np.concatenate([make_box_window(rng, 8000 * index)[0] for index in range(66)])
    np.save(tmp_path / "test" / "drive.npy", events)
    overrides = {"data.path": str(tmp_path), "data.fit": "stretch", "data.sensor": [240, 304], "task.protocol": "gen1"}
    model = hybridc.compile(DETECTOR_SPEC, overrides)
    objective, split = build_objective(model), load_data(model.spec).test
    targets = torch.from_numpy(split.targets)
    detections = torch.cat([targets[..., :4], torch.ones(4, 2, 1), targets[..., 4:]], -1)
    detections[1, 1] = torch.tensor([20, 20, 20.5, 20.5, 2, 0])  # a small false positive with the highest score
    metrics = objective.compute_split_metrics(split, np.arange(4), detections, targets)
    assert (metrics["coco_map"], metrics["class_ap"], metrics["scored_windows"]) == (1, [1, 1], 2)
    assert objective.metrics(detections, targets)["coco_map"] < 0.95
