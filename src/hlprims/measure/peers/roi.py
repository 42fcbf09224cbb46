"""ROI pooling and RoIAlign in OpenVINO: the node alone, without the reorders around it."""

from typing import Any

from hlprims.measure.peers import Contender, PeerUnavailableError, import_peer
from hlprims.measure.trial import Trial
from hlprims.problems.roi import RoiAlign, RoiPool


def _openvino(trial: Trial, threads: int) -> list[Contender]:
    roi = trial.problem
    assert isinstance(roi, RoiPool)
    if roi.dtype != "float32" or roi.indices or roi.edges != "exact":
        raise PeerUnavailableError("the OpenVINO peer has float32, exact edges and no indices")
    ov, ops = import_peer("openvino"), import_peer("openvino.opset13")
    arrays = [trial.arrays[tensor.name] for tensor in roi.inputs]
    if isinstance(roi, RoiAlign):
        arrays[1:] = arrays[1][:, 1:].copy(), arrays[1][:, 0].astype("int32")
    parameters = [ops.parameter(array.shape, array.dtype) for array in arrays]
    if isinstance(roi, RoiAlign):
        how = "avg", "half_pixel_for_nn" if roi.aligned else "asymmetric"
        node = ops.roi_align(*parameters, *roi.bins, roi.sampling_ratio, roi.spatial_scale, *how)
    else:
        node = ops.roi_pooling(*parameters, list(roi.bins), roi.spatial_scale, roi.method)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "PERF_COUNT": True,
    }
    model = ov.Core().compile_model(ov.Model([node], parameters), "CPU", settings)
    request = model.create_infer_request()
    for i, array in enumerate(arrays):
        request.set_input_tensor(i, ov.Tensor(array))

    def run() -> None:
        request.infer(share_outputs=True)

    def counter() -> Any:
        return next(info for info in request.profiling_info if "ROI" in info.node_type)

    run()
    return [
        Contender(
            counter().exec_type,
            run,
            lambda: {"y": request.get_output_tensor().data},
            lambda: counter().real_time.total_seconds(),
        )
    ]


PEERS = {(name, "openvino"): _openvino for name in ("roi_pool", "roi_align")}
