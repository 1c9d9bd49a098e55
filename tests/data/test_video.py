import shutil
from fractions import Fraction

import pytest
from PIL import Image

from dino_extend import DinoExtendError
from dino_extend.core.findings import Findings
from dino_extend.data.images import open_image
from dino_extend.data.source import load_source
from dino_extend.data.video import Video, cached_frames, write_video
from dino_extend.spec import DataSource
from tests.videos import cut_short, grey_video, make_video, noise_video, read_video

av = pytest.importorskip("av")


def greys(paths):
    return [open_image(path).getpixel((0, 0))[0] for path in paths]


def test_uneven_times_and_odd_sizes_survive_a_copy(tmp_path):
    images = [Image.new("RGB", (65, 33), (200, 40, 90))] * 5
    video = Video(make_video(tmp_path / "a.mkv", images, [500, 540, 900, 910, 2500]))
    with write_video(tmp_path / "b.mp4", video.rate) as add:
        for frame in video.frames(stride=2):
            add(frame.image, frame.time)
    times, copies = zip(*read_video(tmp_path / "b.mp4"), strict=True)
    assert times == pytest.approx([0, 0.4, 2])
    assert copies[0].size == (66, 34)
    assert copies[0].getpixel((20, 10)) == pytest.approx((200, 40, 90), abs=5)


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv", "ts", "h264"])
def test_an_intact_file_has_its_frames_times_and_a_truncated_one_is_reported(tmp_path, caplog, suffix):
    path = noise_video(tmp_path / f"a.{suffix}")
    assert [frame.time for frame in Video(path).frames()] == pytest.approx([n / 30 for n in range(40)], abs=1e-3)
    assert not caplog.text
    assert 5 < len(list(Video(cut_short(path)).frames())) < 35
    assert f"a.{suffix} is" in caplog.text and "cut short" in caplog.text


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "flv"])
def test_sound_that_outlasts_the_frames_is_no_damage(tmp_path, suffix):
    video = Video(noise_video(tmp_path / f"a.{suffix}", sound_seconds=3))
    assert (len(list(video.frames())), video.damage) == (40, None)


@pytest.mark.parametrize("starts", [(0, 0, 0), (5000, 1000, 3000), (0, 60_000, 0)])
def test_times_keep_rising_where_the_clock_of_joined_recordings_jumps(tmp_path, starts):
    images, times = [Image.new("RGB", (64, 48))] * 20, range(0, 2000, 100)
    parts = [make_video(tmp_path / "part.ts", images, [start + n for n in times]).read_bytes() for start in starts]
    (tmp_path / "a.ts").write_bytes(b"".join(parts))
    assert [frame.time for frame in Video(tmp_path / "a.ts").frames()] == pytest.approx([n / 10 for n in range(60)])


def test_a_long_pause_is_kept(tmp_path):
    path = make_video(tmp_path / "a.mp4", [Image.new("RGB", (64, 48))] * 3, [0, 100, 60_000])
    assert [frame.time for frame in Video(path).frames()] == pytest.approx([0, 0.1, 60])


def test_tags_need_not_be_utf8(tmp_path):
    path = grey_video(tmp_path / "a.avi", 3)
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert len(list(Video(path).frames())) == 3


def test_a_clock_that_stalls_and_a_size_that_changes_lose_no_frame(tmp_path):
    with write_video(tmp_path / "a.mp4", Fraction(10)) as add:
        for side, time in [(32, 0), (32, 0), (64, 1), (32, 0.5)]:
            add(Image.new("RGB", (side, side)), time)
    assert [image.size for _, image in read_video(tmp_path / "a.mp4")] == [(32, 32)] * 4


def test_a_damaged_frame_is_left_out_with_a_warning(tmp_path, capsys):
    path = grey_video(tmp_path / "a.mp4", 6)
    with av.open(str(path)) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][3]
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * size + data[start + size :])
    assert len(list(Video(path).frames())) == 5
    assert "a.mp4 is damaged: 1 of its frames" in capsys.readouterr().err


def test_a_file_that_is_cut_short_absent_or_taken_for_an_image_is_named(tmp_path):
    whole = grey_video(tmp_path / "whole.mp4", 3)
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[:200])
    for name in ("cut.mp4", "absent.mp4"):
        with pytest.raises(DinoExtendError, match=f"Cannot read the video .*{name}"):
            Video(tmp_path / name)
    with pytest.raises(DinoExtendError, match=r"whole\.mp4 is a video"):
        open_image(whole)


def test_cached_frames_are_spread_out_and_written_once_for_a_videos_content(tmp_path):
    video, cache = grey_video(tmp_path / "a.mp4", 40), tmp_path / "cache"
    files = cached_frames(video, 4, cache)
    assert greys(files) == pytest.approx([0, 40, 80, 120], abs=2)
    assert len(cached_frames(video, 300, cache)) == 8  # two a second
    inodes = [file.stat().st_ino for file in files]
    assert cached_frames(shutil.copy(video, tmp_path / "moved.mp4"), 4, cache) == files
    assert [file.stat().st_ino for file in files] == inodes
    files[1].unlink()
    assert all(file.exists() for file in cached_frames(video, 4, cache))
    assert greys(cached_frames(grey_video(video, 40, first=50), 4, cache))[0] == pytest.approx(50, abs=2)


def test_a_damaged_cached_frame_is_written_again(tmp_path):
    video = grey_video(tmp_path / "a.mp4", 40)
    first, second, *_ = cached_frames(video, 4, tmp_path)
    shutil.copy(first, second)
    assert greys(cached_frames(video, 4, tmp_path)) == pytest.approx([0, 40, 80, 120], abs=2)


def test_a_truncated_replay_video_is_reported_in_every_run(tmp_path, caplog):
    video = cut_short(noise_video(tmp_path / "a.mp4"))
    assert cached_frames(video, 1, tmp_path) == cached_frames(video, 1, tmp_path)
    assert caplog.text.count("a.mp4 is cut short") == 2


def test_a_replay_source_is_a_video_or_a_folder_whose_videos_share_the_limit(tmp_path):
    def replay(path, **keys):
        source = load_source("replay", DataSource(image_dir=path, **keys), Findings(), tmp_path / "cache")
        return greys(source.files.paths)

    folder = tmp_path / "camera"
    assert replay(grey_video(folder / "a.mp4", 20)) == pytest.approx([0, 20, 40, 60], abs=2)
    grey_video(folder / "night/b.MOV", 20, first=100)
    Image.new("RGB", (64, 48), "white").save(folder / "still.png")
    assert replay(folder, video_frames=4) == pytest.approx([255, 0, 40, 100, 140], abs=2)
    assert replay(folder, video_frames=0) == [255]
    (folder / "a.mp4").write_bytes(b"damaged")
    assert replay(folder, video_frames=4) == pytest.approx([255, 100, 140], abs=2)
