<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="rlperf fixture" timestamp="2026-12-25T09:12:36" tests="2" failures="1" errors="0" skipped="0">
    <testcase classname="rlperf.lowlevel" name="probe.bandwidth" time="0.63">
      <failure message="probe.bandwidth lost 74% of its rate: 3.32 GB/s against 12.8 GB/s over 1 run. A fresh process confirmed it: 3.32 GB/s.">fail: probe.bandwidth lost 74% of its rate: 3.32 GB/s against 12.8 GB/s over 1 run. A fresh process confirmed it: 3.32 GB/s.</failure>
      <system-out>3.32 GB/s</system-out>
    </testcase>
    <testcase classname="rlperf.rl" name="probe.work" time="0.48">
      <system-out>10 steps/s</system-out>
    </testcase>
  </testsuite>
</testsuites>
