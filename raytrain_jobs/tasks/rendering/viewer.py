"""A scene in the browser. The server draws each picture, so that it is what `predict` would give for any model."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import viser
from scipy.spatial.transform import Rotation

from raytrain_jobs.tasks.rendering.camera_paths import pinhole
from raytrain_jobs.tasks.rendering.cameras import Camera
from raytrain_jobs.tasks.rendering.pixels import colour_picture, depth_picture

_QUICK_SECONDS, _STILL_SECONDS = 0.12, 2.0
_LEAST_HEIGHT, _MOST_HEIGHT, _MOST_WIDTH = 32, 1080, 2560
_RESTING_SECONDS = 0.25


@dataclass
class _Shown:
    """What a browser was last sent."""

    state: tuple[Any, ...]
    at: float
    is_final: bool


class Viewer:
    """Its page is laid out with the orbit's focus at zero and the cameras at a distance of about 3."""

    def __init__(self, model: Any, cameras: list[Camera], first_frame: int, host: str, port: int) -> None:
        self._server = server = viser.ViserServer(host, port, label="raytrain-jobs", verbose=False)
        self.port, self._model, self._version = server.get_port(), model, 0
        self._focus, self._shown, self._pixels_per_second = model.rig.focus, dict[int, _Shown](), 1e4
        self._unit = float(np.median([np.linalg.norm(one.origin - self._focus) for one in cameras])) / 3 or 1.0
        server.gui.configure_theme(show_share_button=False, show_logo=False)  # sharing goes through viser's relay
        server.scene.set_up_direction(model.rig.up)
        self._status = server.gui.add_text("Weights", "", disabled=True)
        self._picture = server.gui.add_dropdown("Picture", ("colour", "depth"))
        last_frame = first_frame + len(model.rig.poses()) - 1
        self._first_frame, self._frame = first_frame, None
        if last_frame > first_frame:
            self._frame = server.gui.add_slider("Frame", first_frame, last_frame, 1, first_frame)
        group, box = server.scene.add_frame("/cameras", show_axes=False), server.gui.add_checkbox("Cameras", True)
        box.on_update(lambda _: setattr(group, "visible", box.value))
        for number, camera in enumerate(cameras):
            self._add_frustum(number, camera)
        start = next(model.rig.orbit(1))
        server.initial_camera.position, server.initial_camera.look_at = self._on_page(start.origin), (0, 0, 0)
        server.initial_camera.up, server.initial_camera.fov = model.rig.up, _field_of_view(start)

    def _on_page(self, point: np.ndarray) -> np.ndarray:
        return (point - self._focus) / self._unit

    def _add_frustum(self, number: int, camera: Camera) -> None:
        """A click on it looks through that camera."""
        position, turn = self._on_page(camera.origin), Rotation.from_matrix(camera.rotation.T).as_quat()[[3, 0, 1, 2]]
        shape = _field_of_view(camera), camera.lens.width / camera.lens.height
        look = {"scale": 0.1, "thickness": 2, "thickness_units": "screen", "color": (255, 120, 0)}
        frustum = self._server.scene.add_camera_frustum(
            f"/cameras/{number}", *shape, wxyz=turn, position=position, **look
        )

        @frustum.on_click
        def look_through(event: Any) -> None:
            with event.client.atomic():
                event.client.camera.position, event.client.camera.fov = position, shape[0]
                event.client.camera.look_at = position + camera.rotation[2] * np.linalg.norm(position)

    def show(self, model: Any, status: str) -> None:
        self._model, self._status.value, self._version = model, status, self._version + 1

    def refresh(self) -> bool:
        """Draws for each browser that needs it: small while its camera moves, and large once that rests."""
        clients, has_drawn = self._server.get_clients(), False
        self._shown = {number: shown for number, shown in self._shown.items() if number in clients}
        for number, client in clients.items():
            eye, shown = client.camera, self._shown.get(number)
            settings = (self._picture.value, self._frame.value if self._frame else self._first_frame, self._version)
            state = (tuple(eye.wxyz), tuple(eye.position), eye.fov, eye.image_width, eye.image_height, *settings)
            is_moved = shown is None or shown.state != state
            if shown and not is_moved and (shown.is_final or time.monotonic() - shown.at < _RESTING_SECONDS):
                continue
            is_final = shown is not None and shown.state[:-1] == state[:-1]
            self._draw(client.scene.set_background_image, state, _STILL_SECONDS if is_final else _QUICK_SECONDS)
            self._shown[number], has_drawn = _Shown(state, time.monotonic(), is_final), True
        return has_drawn

    def _draw(self, send: Callable[..., None], state: tuple[Any, ...], seconds: float) -> None:
        turn, position, angle, page_width, page_height, picture, frame, _ = state
        aspect, began = max(1, page_width) / max(1, page_height), time.monotonic()
        affordable = max(_LEAST_HEIGHT, math.sqrt(seconds * self._pixels_per_second / aspect))
        height = max(1, round(min(affordable, page_height, _MOST_HEIGHT, _MOST_WIDTH / aspect)))
        lens = pinhole(max(1, round(height * aspect)), height, height / 2 / math.tan(angle / 2))
        rotation = Rotation.from_quat([*turn[1:], turn[0]]).as_matrix().T
        camera = Camera(lens, rotation, -rotation @ (self._focus + self._unit * np.array(position)))
        maps = self._model.render_view(camera, self._model.rig.poses()[round(frame) - self._first_frame])
        image = colour_picture(maps["rgb_map"], lens.width) if picture == "colour" else depth_picture(maps, lens)
        send(image.permute(1, 2, 0).cpu().numpy(), format="jpeg", jpeg_quality=90)
        self._pixels_per_second = lens.width * lens.height / (time.monotonic() - began)

    def close(self) -> None:
        self._server.stop()


def _field_of_view(camera: Camera) -> float:
    """From top to bottom."""
    return 2 * math.atan(camera.lens.height / 2 / camera.lens.fy)
