"""Videos: telling them from images, choosing their frames, and decoding only those."""

from mmdecode.utils.video.files import VideoFile, find_video, read_video
from mmdecode.utils.video.frames import Video
from mmdecode.utils.video.sampling import Sampling

__all__ = ["Sampling", "Video", "VideoFile", "find_video", "read_video"]
