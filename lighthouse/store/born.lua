-- When this Redis was first found without our data, by its own clock. It is also the health check: it writes, so it
-- fails on a replica, and it tries every command that sync.lua needs.
-- KEYS: the marker, and a key to try commands on. ARGV: ttl_ms
local marker, probe = KEYS[1], KEYS[2]

-- Redis's own error does not say which command a script was refused.
local function call(command, ...)
  local answer = redis.pcall(command, ...)
  if type(answer) == 'table' and answer.err then error({err = answer.err .. ' (in ' .. command .. ')'}) end
  return answer
end

local time = call('TIME')
local born = redis.pcall('GET', marker)
if type(born) == 'table' and not born.err:find('^WRONGTYPE') then call('GET', marker) end
if type(born) ~= 'string' or not born:find('^%d+$') then
  born = string.format('%.0f', time[1] * 1000 + math.floor(time[2] / 1000))
end
call('SET', marker, born, 'PX', ARGV[1])

call('DEL', probe)
call('EXISTS', probe)
call('PEXPIRE', probe, 1)
call('HMGET', probe, '')
call('HGETALL', probe)
call('HDEL', probe, '')
call('LLEN', probe)
call('LRANGE', probe, 0, 0)
call('LPOP', probe)
-- Each of these two makes the probe, and the next command removes it.
call('RPUSH', probe, '')
call('LPOP', probe)
call('HSET', probe, '', '')
call('DEL', probe)
return born
