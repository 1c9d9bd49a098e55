"""CSV files of boxes, as TensorFlow's tutorials, Roboflow and spreadsheets write them."""

import pytest

from dino_extend.core.errors import DinoExtendError
from tests.datasets import BAT, CORNERS, found, load, named_boxes, write_image, write_labels

HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"
ROW = f"a.jpg,100,80,{BAT},10,20,40,60\n"
EXPECTED = [("a.jpg", BAT, CORNERS)]


def load_csv(tmp_path, text):
    entry = write_labels(tmp_path, {"boxes.csv": text}, images=["a.jpg", "b.jpg"])
    return load({"image_dir": entry["image_dir"], "json_file": tmp_path / "labels/boxes.csv"})


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW,
        f"{HEADER}\n{ROW},,,,,,,\n# checked\n".replace("\n", "\r\n").encode("utf-8-sig"),
        f"sep=;\nBoxes of May\n{(HEADER + ROW).replace(',', ';')}",
        (HEADER + ROW).replace(",", "\t"),
        (HEADER + ROW).replace(",", ", "),
        f",{HEADER}0,{ROW}",  # pandas' index
        HEADER + ROW + HEADER,
        f'Label,X Min,X Max,Y Min,Y Max,Image,Score\n"{BAT}",10.0,40.0,20.0,60.0,a.jpg,0.9\n',
        f"filename;class;xmin;ymin;xmax;ymax\na.jpg;{BAT};10,0;20,000;40;60\n",
        HEADER + ROW.replace("100,80", "30,40"),  # the box's own size
        HEADER + ROW.replace("100,80", ","),
        HEADER + ROW.replace("a.jpg", "a"),
        f"a.jpg,10,20,40,60,{BAT}\n",
    ],
)
def test_each_form_gives_the_same_box(tmp_path, text):
    source, findings = load_csv(tmp_path, text)
    assert named_boxes(source) == EXPECTED and not findings.at("error")
    assert "b.jpg" in found(findings, "note")["no_label_file"]


@pytest.mark.parametrize("text", [f"{HEADER}b.jpg,100,80,,,,,\n{ROW}", f"b.jpg,,,,,\na.jpg,10,20,40,60,{BAT}\n"])
def test_a_row_without_a_box_is_a_negative(tmp_path, text):
    source, findings = load_csv(tmp_path, text)
    assert named_boxes(source) == EXPECTED and len(source.annotations.images) == 2 and not findings.at("error")


@pytest.mark.parametrize("number", ["1,040.5", "1.040,5", "1\N{NO-BREAK SPACE}040,5"])
def test_a_thousands_mark_that_can_be_nothing_else(tmp_path, number):
    entry = write_labels(tmp_path, {"a.csv": f"file;class;x1;y1;x2;y2\na.jpg;{BAT};10;20;{number};60"}, images=[])
    write_image(tmp_path / "images/a.jpg", (1100, 80))
    assert named_boxes(load(entry)[0]) == [("a.jpg", BAT, [10, 20, 1040.5, 60])]


@pytest.mark.parametrize("labels", ["labels", "labels/boxes.csv"])
@pytest.mark.parametrize("key", [{}, {"format": "csv"}])
def test_label_dir_takes_the_file_or_its_folder(tmp_path, labels, key):
    entry = write_labels(tmp_path, {"boxes.csv": HEADER + ROW, "log.csv": "day,camera\n1,2"}, images=["a.jpg"], **key)
    assert named_boxes(load(entry | {"label_dir": tmp_path / labels})[0]) == EXPECTED


def test_files_in_subfolders_name_the_images_beside_them(tmp_path):
    files = {f"{day}/boxes.csv": HEADER + ROW for day in ("mon", "tue")}
    source, _ = load(write_labels(tmp_path, files, images=["mon/a.jpg", "tue/a.jpg"]))
    assert named_boxes(source) == [(f"{day}/a.jpg", BAT, CORNERS) for day in ("mon", "tue")]


def test_crowds_splits_and_dontcare(tmp_path):
    rows = [f"a.jpg,{BAT},1,train", f"a.jpg,{BAT},0,train", "b.jpg,DontCare,0,val"]
    text = "filename,class,iscrowd,split,x1,y1,x2,y2\n" + "".join(f"{row},10,20,40,60\n" for row in rows)
    annotations = load_csv(tmp_path, text)[0].annotations
    assert annotations.boxes.crowd.tolist() == [True, False, True] and len(annotations.categories) == 1
    assert [image.subset for image in annotations.images] == ["train", "val"]


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        (HEADER + ROW.replace(",40,", ",wide,"), "bad_label", 'line 2: xmax is "wide"'),
        (HEADER + ROW.replace(",60", ""), "bad_label", 'line 2: ymax is ""'),
        (HEADER + ROW.replace(BAT, ""), "bad_label", "line 2: the box has no class"),
        (HEADER + ROW.replace(BAT, "bat, wooden"), "bad_label", "does not fit"),
        (HEADER + ROW.replace(",40,", ',"1,040",'), "bad_label", "thousands or decimals"),
        ((HEADER + ROW).replace(",", ";").replace(";40;", ";1.040;"), "bad_label", "thousands or decimals"),
        (HEADER + ROW + ROW.replace("100,80", "200,160"), "bad_label", "line 3 has 200 x 160"),
        (f"a.jpg,10,20,?,60,{BAT}\nb.jpg,10,20,40,60,{BAT}\n", "bad_label", "line 1"),
        (HEADER + ROW.replace("100,80", "200,160"), "size_mismatch", "a.jpg is 100 x 80"),
        (HEADER + ROW.replace("10,20,40,60", ".1,.25,.4,.75"), "box_convention", "fractions"),
        (HEADER + ROW.replace("10,20,40,60", "50,40,20,20") * 5, "box_convention", "left, top, width, height"),
    ],
)
def test_a_fault_is_named(tmp_path, text, kind, cause):
    assert cause in found(load_csv(tmp_path, text)[1], "error")[kind]


@pytest.mark.parametrize("text", ["filename,class,x,y,w,h\na.jpg,bat,10,20,30,40", "a.jpg,1,10,20,40,60"])
def test_columns_that_could_mean_two_things_are_not_guessed(tmp_path, text):
    with pytest.raises(DinoExtendError, match=r"boxes\.csv .* Give it a header"):
        load_csv(tmp_path, text)
