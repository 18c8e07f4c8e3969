<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="rlperf fixture" timestamp="2026-12-25T09:12:04" tests="2" failures="0" errors="0" skipped="0">
    <testcase classname="rlperf.lowlevel" name="probe.bandwidth" time="0.54">
      <system-out>12.8 GB/s</system-out>
    </testcase>
    <testcase classname="rlperf.rl" name="probe.work" time="0.50">
      <system-out>10 steps/s</system-out>
    </testcase>
  </testsuite>
</testsuites>
