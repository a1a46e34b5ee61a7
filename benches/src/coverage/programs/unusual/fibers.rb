# Two seconds in fibers, each of which has a native stack of its own.
producers = Array.new(8) do
  Fiber.new { loop { Fiber.yield((1..20).map { |i| (i * 31 % 97).to_s }.sort.join.scan(/1\d/)) } }
end
producers.each(&:resume) while Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID) < 2
