-- Two seconds in LuaJIT's traces, its interpreter, coroutines and calls through its FFI.
local ffi = require("ffi")
ffi.cdef("double cbrt(double);")

local function fibonacci(n)
  return n < 2 and n or fibonacci(n - 1) + fibonacci(n - 2)
end

local produce = coroutine.wrap(function()
  for i = 1, math.huge do coroutine.yield(tostring(ffi.C.cbrt(i % 9973))) end
end)

while os.clock() < 2 do
  local words = {}
  for i = 1, 10000 do words[i] = produce() end
  table.sort(words, function(a, b) return a < b end)
  table.concat(words, " "):gsub("%d+", string.reverse)
  fibonacci(29)
end
