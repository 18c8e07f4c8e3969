<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="rlperf imported-nv" timestamp="2026-12-25T09:12:04" tests="1" failures="0" errors="0" skipped="0">
    <testcase classname="rlperf.lowlevel" name="gpu0.h2d.pinned" time="0.00">
      <system-out>12.2 GB/s</system-out>
    </testcase>
  </testsuite>
</testsuites>
