"""A producer that lets its dependents start at once, and writes their input milliseconds later."""

from launch.ops import flow
from launch.planning.plan import Launch, named
from launch.runtime import driver
from launch.runtime.program import Program
from tests.gpu.late_copy_spec import LateCopyParams, LateCopySpec


def copy_late(source, target):
    flow.load([LateCopySpec()], source.device)
    if not flow.is_dry():
        params = LateCopyParams(named("source"), named("target"), len(source))
        program = Program(driver.device(source.device.index), [Launch(LateCopySpec(), 1, params, pdl=False)])
        program.launch({"source": source.data_ptr(), "target": target.data_ptr()})
